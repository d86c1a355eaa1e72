"""PointNet++'s levels: ever fewer points with ever wider features, and the way back to the finer ones."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pcdet.models.layers.grouping import BallQuerySettings, SetAbstraction
from pcdet.models.layers.rows import shared_mlp
from pcdet.models.point_rows import PointRows
from pcdet.ops.neighbours import farthest_points, group_valid_rows
from pcdet.ops.regions import three_nearest

ALL_IN_ONE = -1  # as a number of centres


class Level(NamedTuple):
    """N points with their `features`, `[N, C]`."""

    points: PointRows
    features: Tensor


class Downsampling(SetAbstraction):
    """Spreads centres over each frame by farthest point sampling, and pools the points around them.

    Args:
        settings: The radii, and the slots and the network for each.
        c_in: The channels of the points' features.
        count: The centres in each frame. With `ALL_IN_ONE`, one at the origin pools all points, however far they are.
            All frames must then have equally many.
    """

    def __init__(self, settings: BallQuerySettings, c_in: int, count: int) -> None:
        super().__init__(settings, c_in)
        self._count = count

    def forward(self, level: Level) -> Level:  # type: ignore[override]
        """The next level, with `count` points in each frame."""
        xyz, _, batch_size = level.points
        if self._count == ALL_IN_ONE:
            centres = xyz.new_zeros(batch_size, 1, 3)
            rows = torch.arange(len(xyz), device=xyz.device).view(batch_size, -1)
            features = self.pool(xyz, level.features, centres[:, 0], [rows] * len(self.mlps))
        else:
            starts = level.points.starts
            centres = group_valid_rows(xyz, farthest_points(xyz, starts, self._count))
            features = super().forward(xyz, level.features, starts, centres)
        return Level(PointRows.of_frames(centres), features)


class FeaturePropagation(nn.Module):
    """Carries a level's features to the points of a finer one, and mixes them with those points' own.

    Args:
        widths: The channels of both levels together, and then those of each layer.
    """

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.mlp = shared_mlp(widths)

    def forward(self, fine: Level, coarse: Level) -> Level:
        """`fine` with new features. In `coarse`, every frame has equally many points."""
        sources = coarse.points.xyz
        lists = torch.arange(len(sources), device=sources.device).view(coarse.points.batch_size, -1)
        rows = three_nearest(sources, lists, fine.points.xyz, fine.points.frames)
        offsets = fine.points.xyz[:, None] - group_valid_rows(sources, rows)
        carried = interpolate(coarse.features, rows, offsets)
        return fine._replace(features=self.mlp(torch.cat([carried, fine.features], dim=1)))


def interpolate(features: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
    """Average neighbours' features, each weighted by the inverse of its distance.

    Args:
        features: `[P, C]`.
        rows: `[..., K]`: the neighbours of each place. With -1 for all of them, the result is zero.
        offsets: `[..., K, 3]` metres between the place and each neighbour.

    Returns:
        `[..., C]`.
    """
    closeness = 1 / (offsets.norm(dim=-1, keepdim=True) + 1e-8)
    weights = closeness / closeness.sum(-2, keepdim=True)
    return (group_valid_rows(features, rows) * weights.to(features.dtype)).sum(-2)
