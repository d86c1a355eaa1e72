"""Two ways to group points into pillars, the columns of the grid: padded to equal counts, or in one sorted list.

Both offer `pool` and `spread`, so that one encoder serves either.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class PaddedPillars:
    """V pillars with the same number of slots for points, as the voxeliser makes them.

    Args:
        points: `[V, slots, C]`, padded with zeros.
        counts: `[V]`, the points in each pillar.
        voxel_coords: `[V, 4]`: frame, z, y, x.

    Attributes:
        points: As given.
        coords: `[V, 3]` int32: frame, y, x.
        means: `[V, 3]`, the mean position of each pillar's points.
    """

    def __init__(self, points: Tensor, counts: Tensor, voxel_coords: Tensor) -> None:
        counts = counts[:, None]
        voxel_coords = voxel_coords.int()
        slots = torch.arange(points.shape[1], device=points.device)
        self.points = points
        self.coords = torch.cat([voxel_coords[:, :1], voxel_coords[:, 2:]], dim=1)
        self.means = points[..., :3].sum(1) / counts.clamp(min=1)
        self._is_point = (slots < counts)[..., None]

    def pool(self, values: Tensor) -> Tensor:
        """Take each pillar's maximum: `[V, slots, C]` -> `[V, C]`."""
        return values.max(1).values

    def spread(self, values: Tensor) -> Tensor:
        """Give each point its pillar's value: `[V, C]` -> `[V, slots, C]`."""
        return values[:, None].expand(-1, self.points.shape[1], -1)

    def without_padding(self, values: Tensor) -> Tensor:
        """Zero the empty slots of `[V, slots, C]`."""
        return values * self._is_point


class SortedPoints(NamedTuple):
    """The N points that lie over the grid, sorted by their V pillars.

    Attributes:
        points: `[N, C]`, without the frame column.
        point_pillars: `[N]` int64, each point's row in `pillar_coords`.
        pillar_coords: `[V, 3]` int32: frame, y, x.
    """

    points: Tensor
    point_pillars: Tensor
    pillar_coords: Tensor


class ListedPillars:
    """V pillars with any number of points each, and no padding.

    Attributes:
        points: `[N, C]`.
        coords: `[V, 3]` int32: frame, y, x.
        means: `[V, 3]`, the mean position of each pillar's points.
    """

    def __init__(self, sorted_points: SortedPoints) -> None:
        self.points = sorted_points.points
        self.coords = sorted_points.pillar_coords
        self._point_pillars = sorted_points.point_pillars
        # A column of ones counts the points in the same pass.
        sums = self._reduce(nn.functional.pad(self.points[:, :3], (0, 1), value=1), "sum")
        self.means = sums[:, :3] / sums[:, 3:]

    def pool(self, values: Tensor) -> Tensor:
        """Take each pillar's maximum: `[N, C]` -> `[V, C]`. The values come from a ReLU, so it may start from zero."""
        return self._reduce(values, "amax")

    def spread(self, values: Tensor) -> Tensor:
        """Give each point its pillar's value: `[V, C]` -> `[N, C]`."""
        return values.index_select(0, self._point_pillars)

    def without_padding(self, values: Tensor) -> Tensor:
        """There is none to remove."""
        return values

    def _reduce(self, values: Tensor, reduction: str) -> Tensor:
        zeros = values.new_zeros(self.coords.shape[0], values.shape[1])
        return zeros.scatter_reduce(0, self._point_pillars[:, None].expand_as(values), values, reduction)


Pillars = PaddedPillars | ListedPillars


def sort_into_pillars(points: Tensor, low: Tensor, size: Tensor, cells: tuple[int, int]) -> SortedPoints:
    """Drop the points beyond the grid along x and y, and sort the rest by pillar. This reads the device once.

    Args:
        points: `[P, 1 + C]`, as in a batch.
        low: `[2]`, the grid's lower corner along x and y, in metres.
        size: `[2]`, a pillar's size along x and y, in metres.
        cells: The number of pillars along x and y.

    Returns:
        The points and their pillars, in the order of frame, y and x.
    """
    nx, ny = cells
    x, y = ((points[:, 1:3] - low) / size).floor().unbind(1)
    inside = (x >= 0) & (x < nx) & (y >= 0) & (y < ny)  # false for NaN
    keys = (points[:, 0].long() * ny + y.long()) * nx + x.long()
    keys, order = keys.where(inside, -1).sort(stable=True)  # the points outside come first
    opens_pillar = keys.diff(prepend=keys.new_full((1,), -1)) != 0
    outside, pillar_count = torch.stack([(~inside).sum(), opens_pillar.sum()]).tolist()

    point_pillars = opens_pillar[outside:].cumsum(0) - 1
    pillar_keys = keys.new_empty(pillar_count).scatter_(0, point_pillars, keys[outside:])
    coords = torch.stack([pillar_keys // (nx * ny), pillar_keys // nx % ny, pillar_keys % nx], dim=1)
    return SortedPoints(points[order[outside:], 1:], point_pillars, coords.int())
