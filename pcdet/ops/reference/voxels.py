"""Hard voxelisation, by sorting."""

import torch
from torch import Tensor

from pcdet.ops.transfers import constant
from pcdet.ops.window import Shape


def voxelize(
    points: Tensor, low: Tensor, size: Tensor, cells: Shape, max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `Voxels`. The grid has the corner `low`, cells of `size`, and `cells` of them, each by x, y, z."""
    position = ((points[:, :3] - low) / size).floor()
    in_grid = ((position >= 0) & (position < constant(cells, like=low))).all(1)
    usable = in_grid & points.isfinite().all(1)
    points = points[usable]
    cell = position[usable].long()

    # A stable sort groups the points by cell and keeps their order within each.
    keys = (cell[:, 2] * cells[1] + cell[:, 1]) * cells[0] + cell[:, 0]
    keys, order = keys.sort(stable=True)
    _, group, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    group_starts = counts.cumsum(0) - counts
    slot = torch.arange(len(keys), device=keys.device) - group_starts[group]

    # The groups become voxels in the order of their first points.
    first_point, by_appearance = order[group_starts].sort()
    voxel = by_appearance.argsort()[group]
    stored = (voxel < max_voxels) & (slot < max_points)
    voxels = points.new_zeros(min(len(counts), max_voxels), max_points, points.shape[1])
    voxels[voxel[stored], slot[stored]] = points[order[stored]]

    coords = cell[first_point[:max_voxels]].flip(1)
    stored_counts = counts[by_appearance[:max_voxels]].clamp(max=max_points)
    return voxels, coords.int(), stored_counts.int()
