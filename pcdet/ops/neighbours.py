"""Sampling points, finding their neighbours, and grouping those. Nothing here reads the device.

Points `[P, 3]` are grouped by frame, and `starts: [B + 1]` gives each frame's first row. A query gives int32 rows
for a fixed number of slots: the first neighbours, then the first one again, or all -1 if there is none.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pcdet.ops.backend import backend_for
from pcdet.ops.window import Shape


def _xyz(points: Tensor) -> Tensor:
    return points.detach().float().contiguous()


def frame_starts(frames: Tensor, batch_size: int) -> Tensor:
    """From each row's frame, in rising order."""
    return torch.searchsorted(frames.long().contiguous(), torch.arange(batch_size + 1, device=frames.device))


def farthest_points(points: Tensor, starts: Tensor, count: int) -> Tensor:
    """int32 `[B, count]` rows: a frame's first point, then always the farthest from those before.

    A frame with too few points repeats them, and one with none gives -1.
    """
    rows = backend_for(points).farthest_points(_xyz(points), starts, count)
    return rows.gather(1, torch.arange(count, device=rows.device) % starts.diff().clamp(min=1)[:, None])


def ball_query(points: Tensor, starts: Tensor, centres: Tensor, radius: float, slots: int) -> Tensor:
    """`[B, Q, slots]`: in row order, the points of its frame that are nearer than `radius` to `centres: [B, Q, 3]`."""
    return backend_for(points).ball_query(_xyz(points), starts, _xyz(centres), radius, slots)


def voxel_query(
    keys: Tensor, shape: Shape, points: Tensor, cells: Tensor, centres: Tensor, reach: Shape, radius: float, slots: int
) -> Tensor:
    """`[Q, slots]`: in the order of the sorted `keys`, the sites within `reach` cells of `cells: [Q, 4]` (frame, z, y,
    x; anywhere) whose `points` are no farther than `radius` from `centres: [Q, 3]`.
    """
    arguments = keys, tuple(shape), _xyz(points), cells.long().contiguous(), _xyz(centres), tuple(reach)
    return backend_for(keys).voxel_query(*arguments, radius, slots)


def group_rows(features: Tensor, rows: Tensor) -> Tensor:
    """`features: [N, C]` at `rows: [...]` -> `[..., C]`, with zeros for -1. The gradient is deterministic."""
    return _Grouping.apply(features, rows.flatten().int()).view(*rows.shape, features.shape[1])


class _Grouping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.count, ctx.backend = len(features), backend_for(features)
        return ctx.backend.gather_rows(features, rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.backend.sum_rows(gradient, *ctx.saved_tensors, ctx.count), None
