"""Two ways to group points into pillars, the columns of the grid: padded to equal counts, or in one sorted list.

Both offer `pool` and `spread`, so that one encoder serves either. The list serves voxels too, whose coordinates also
have a z.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pcdet.ops import VoxelGrid
from pcdet.ops.transfers import constant, upload
from pcdet.ops.window import opens_run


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
    """

    def __init__(self, sorted_points: SortedPoints) -> None:
        self.points = sorted_points.points
        self.coords = sorted_points.pillar_coords
        self._point_pillars = sorted_points.point_pillars

    @cached_property
    def means(self) -> Tensor:
        """`[V, 3]`, the mean position of each pillar's points."""
        return self.mean(self.points[:, :3])

    def mean(self, values: Tensor) -> Tensor:
        """Take each pillar's mean: `[N, C]` -> `[V, C]`."""
        sums = self._reduce(nn.functional.pad(values, (0, 1), value=1), "sum")  # the ones count the points
        return sums[:, :-1] / sums[:, -1:]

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


def sort_into_cells(points: Tensor, grid: VoxelGrid, axes: int) -> SortedPoints:
    """Drop the points beyond the grid, and sort the rest by their cell. This reads the device once.

    Args:
        points: `[P, 1 + C]`, as in a batch.
        grid: The range and the cells' size.
        axes: 2 for pillars, which are of any height, or 3 for voxels.

    Returns:
        The points and their cells, in the order of frame, (z,) y and x.
    """
    # In float32 whatever the points' type, as the voxeliser has them.
    low, size = upload(torch.tensor([grid.point_range[:axes], grid.voxel_size[:axes]]).float(), points.device)
    cells = ((points[:, 1 : 1 + axes] - low) / size).floor()
    inside = ((cells >= 0) & (cells < constant(grid.cells[:axes], like=cells))).all(1)  # false for NaN
    strides = [math.prod(grid.cells[:axis]) for axis in range(axes, -1, -1)]  # of the frame, (z,) y and x
    coords = torch.cat([points[:, :1], cells.flip(1)], dim=1).long()
    keys = (coords * constant(strides, like=coords)).sum(1)
    keys, order = keys.where(inside, -1).sort(stable=True)  # the points outside come first
    opens_cell = opens_run(keys) & (keys >= 0)
    outside, cell_count = torch.stack([(~inside).sum(), opens_cell.sum()]).tolist()

    point_cells = opens_cell[outside:].cumsum(0) - 1
    order = order[outside:]
    any_point = order.new_empty(cell_count).scatter_(0, point_cells, order)
    return SortedPoints(points[order, 1:], point_cells, coords[any_point].int())
