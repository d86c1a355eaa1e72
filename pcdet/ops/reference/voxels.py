import torch
from torch import Tensor


def voxelize(
    points: Tensor, low: Tensor, size: Tensor, cells: tuple[int, ...], max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    position = ((points[:, :3] - low) / size).floor()
    usable = ((position >= 0) & (position < low.new_tensor(cells))).all(1) & points.isfinite().all(1)
    points, cell = points[usable], position[usable].long()

    # A stable sort groups the points by cell and keeps their order within each.
    keys, order = ((cell[:, 2] * cells[1] + cell[:, 1]) * cells[0] + cell[:, 0]).sort(stable=True)
    _, group, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    starts = counts.cumsum(0) - counts
    slot = torch.arange(len(keys), device=keys.device) - starts[group]

    first_point, by_appearance = order[starts].sort()
    voxel = by_appearance.argsort()[group]
    stored = (voxel < max_voxels) & (slot < max_points)
    voxels = points.new_zeros(min(len(counts), max_voxels), max_points, points.shape[1])
    voxels[voxel[stored], slot[stored]] = points[order[stored]]
    coords = cell[first_point[:max_voxels]].flip(1)
    return voxels, coords.int(), counts[by_appearance[:max_voxels]].clamp(max=max_points).int()
