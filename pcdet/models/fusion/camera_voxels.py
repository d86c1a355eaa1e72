"""Voxelises lifted points, with a gradient for their features."""

from typing import NamedTuple

import torch
from torch import Tensor

from pcdet.ops import VoxelGrid
from pcdet.ops.neighbours import frame_starts, sum_into_rows
from pcdet.ops.transfers import constant
from pcdet.ops.window import Shape, decode_keys, encode_keys


class CameraVoxels(NamedTuple):
    """V voxels, frame after frame, and within a frame in the order of their first points.

    Attributes:
        features: `[V, C]`, the mean of each one's first points.
        indices: `[V, 4]` int64: the frame, z, y, x.
    """

    features: Tensor
    indices: Tensor


def voxelize_with_gradient(
    points: Tensor, features: Tensor, grid: VoxelGrid, shape: Shape, caps: tuple[int, int], batch_size: int
) -> CameraVoxels:
    """Average features by the rules of `pcdet.ops.voxelize`, for a whole batch and with one host read.

    Args:
        points: `[L, 1 + 3 or more]`: the frame, which does not fall, then x, y and z.
        features: `[L, C]`.
        grid: The range and the voxels' size.
        shape: The cells along z, y and x of the sparse tensor that the voxels are for.
        caps: The most points in a voxel, and the most voxels in a frame.
        batch_size: B.
    """
    max_points, max_voxels = caps
    frames = points[:, 0].long()
    keys = _cell_keys(points, grid, shape)
    rows = torch.arange(len(keys), device=keys.device)

    sorted_keys, order = keys.sort(stable=True)
    run_starts = torch.searchsorted(sorted_keys, keys)
    first_points = order[run_starts]  # of each point's voxel
    places = torch.empty_like(order).scatter_(0, order, rows) - run_starts  # among that voxel's points

    opens_voxel = (places == 0) & (keys >= 0)
    opened_before = torch.nn.functional.pad(opens_voxel.cumsum(0), (1, 0))
    opened_in_frame = opened_before[:-1] - opened_before[frame_starts(frames, batch_size)[frames]]
    opens_voxel &= opened_in_frame < max_voxels
    openers = opens_voxel.nonzero()[:, 0]

    is_stored = opens_voxel[first_points] & (places < max_points)
    voxel_of_point = (opens_voxel.cumsum(0) - 1)[first_points].where(is_stored, -1)
    with_ones = torch.nn.functional.pad(features, (0, 1), value=1)  # which count the points
    sums = sum_into_rows(with_ones, voxel_of_point, len(openers))
    return CameraVoxels(sums[:, :-1] / sums[:, -1:], decode_keys(keys[openers], shape))


def _cell_keys(points: Tensor, grid: VoxelGrid, shape: Shape) -> Tensor:
    """`[L]` int64, with -1 for a point outside. It is in float32 whatever the points' type, as in the voxeliser."""
    xyz = points[:, 1:4].float()
    limits = list(map(min, grid.cells, reversed(shape)))
    low, size, limit = constant([grid.point_range[:3], grid.voxel_size, limits], like=xyz)
    cells = ((xyz - low) / size).floor()
    is_inside = ((cells >= 0) & (cells < limit)).all(1)
    x, y, z = cells.long().unbind(1)
    return encode_keys(points[:, 0], z, y, x, shape).where(is_inside, -1)
