"""Vector pooling: features at arbitrary points that keep apart what lies on each side (PV-RCNN++; Shi et al., 2022).

Set abstraction runs one network on all neighbours and keeps their maximum, which forgets where each was. Here the cube
around a centre is cut into cells, each cell has weights of its own, and the results stand side by side.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt, WrapValidator, model_validator
from torch import Tensor, nn
from torch.nn import functional

from pcdet.config.settings import Settings, Widths, chosen_by
from pcdet.errors import ConfigError
from pcdet.models.layers.blocks import fully_connected, kaiming_
from pcdet.models.layers.grouping import BallQuerySettings, SetAbstraction, used_rows
from pcdet.models.layers.point_levels import interpolate
from pcdet.ops.neighbours import group_valid_rows
from pcdet.ops.regions import box_query, first_in_cells, three_nearest
from pcdet.ops.transfers import constant

_NAME = "VectorPoolAggregationModuleMSG"
_MOST_CANDIDATES = 1000  # OpenPCDet's limit, on which its checkpoints' results depend
_MOST_GROUPS = 4


class CubeSettings(Settings):
    """One size of cube around each centre."""

    num_local_voxel: tuple[PositiveInt, PositiveInt, PositiveInt]
    """The cube's cells along x, y and z."""
    max_neighbor_distance: PositiveFloat
    """Half of the cube's side, in metres."""
    neighbor_nsample: int = -1
    """If positive, the most points to interpolate from, or the most cells to fill. The first are taken."""
    post_mlps: Widths = Field(min_length=1)
    """The widths of the layers that mix the cells."""


class VectorPoolSettings(Settings):
    """How to pool the points in cubes of several sizes."""

    name: Literal["VectorPoolAggregationModuleMSG"]
    """With this name the block is a vector pooling, and otherwise a set abstraction."""
    local_aggregation_type: Literal["local_interpolation", "voxel_random_choice"]
    """Whether a cell interpolates the three points nearest to its middle, or takes the first point in it."""
    num_reduced_channels: PositiveInt | None = None
    """The features are first summed down to this width, which must divide theirs."""
    num_channels_of_local_aggregation: PositiveInt = 32
    """The channels that each cell's own weights give."""
    msg_post_mlps: Widths = Field(min_length=1)
    """The widths of the layers that mix the cubes and the centre's position."""
    num_groups: int = Field(ge=1, le=_MOST_GROUPS)
    """The number of cubes."""
    group_cfg_0: CubeSettings
    """The first cube."""
    group_cfg_1: CubeSettings | None = None
    """The second."""
    group_cfg_2: CubeSettings | None = None
    """The third."""
    group_cfg_3: CubeSettings | None = None
    """The fourth."""

    @property
    def cubes(self) -> list[CubeSettings]:
        """Those that are in use."""
        given = (self.group_cfg_0, self.group_cfg_1, self.group_cfg_2, self.group_cfg_3)
        return [cube for cube in given[: self.num_groups] if cube]

    @property
    def channels(self) -> int:
        """The channels of the pooled features."""
        return self.msg_post_mlps[-1]

    def reduced_channels(self, c_in: int) -> int:
        """The width that features of `c_in` channels are summed down to."""
        return self.num_reduced_channels or c_in

    @model_validator(mode="after")
    def _one_block_per_group(self) -> "VectorPoolSettings":
        if len(self.cubes) < self.num_groups:
            raise ValueError(f"NUM_GROUPS needs the blocks GROUP_CFG_0 to GROUP_CFG_{self.num_groups - 1}")
        return self


def chosen_by_name(by_balls: type[BallQuerySettings], by_cubes: type[VectorPoolSettings]) -> WrapValidator:
    """Annotates the union of both kinds of block, which their `NAME` tells apart."""
    return chosen_by(lambda block: by_cubes if isinstance(block, Mapping) and block.get("NAME") == _NAME else by_balls)


def pooling_layer(settings: BallQuerySettings | VectorPoolSettings, c_in: int) -> nn.Module:
    """The layer that a block describes, for features of that width. Both kinds take the same arguments."""
    if isinstance(settings, VectorPoolSettings):
        return VectorPool(settings, c_in)
    return SetAbstraction(settings, c_in)


class VectorPool(nn.Module):
    """Pools the points around each centre in cubes of several sizes.

    Args:
        settings: The cubes, and the networks.
        c_in: The channels of the points' features.
    """

    def __init__(self, settings: VectorPoolSettings, c_in: int) -> None:
        super().__init__()
        self._channels = settings.reduced_channels(c_in)
        if not self._channels or c_in % self._channels:
            problem = f"MODEL: NUM_REDUCED_CHANNELS is {self._channels}, but the points there have {c_in} features"
            raise ConfigError(problem, fix="remove the key, or use a divisor; the scan's x, y and z do not count")
        kind = _Interpolating if settings.local_aggregation_type == "local_interpolation" else _FirstPoint
        for number, cube in enumerate(settings.cubes):
            self.add_module(f"layer_{number}", kind(cube, self._channels, settings.num_channels_of_local_aggregation))
        joined_width = 3 + sum(cube.post_mlps[-1] for cube in settings.cubes)
        self.msg_post_mlps = fully_connected(joined_width, settings.msg_post_mlps, as_conv=True)

    def forward(
        self, points: Tensor, features: Tensor, starts: Tensor, centres: Tensor, used: Tensor | None = None
    ) -> Tensor:
        """Takes the arguments of `SetAbstraction`. The result is `[centres in use, settings.channels]`."""
        *cubes, mixing = self.children()
        reduced = features.unflatten(1, (features.shape[1] // self._channels, self._channels)).sum(1)
        pooled = [cube(points, reduced, starts, centres, used) for cube in cubes]
        columns = torch.cat([part.T for part in (used_rows(centres, used), *pooled)])
        return mixing(columns[None])[0].T


class _Cube(nn.Module):
    """One size of cube. A subclass says what describes a cell.

    The networks run on `[1, C, centres]`. As rows, the many equal empty cubes would cost BatchNorm its precision.
    """

    offset_channels: int

    def __init__(self, settings: CubeSettings, c_in: int, cell_width: int) -> None:
        super().__init__()
        self.settings = settings
        cells = math.prod(settings.num_local_voxel)
        width = cells * cell_width
        per_cell = _CellConv(cells * (c_in + self.offset_channels), width, 1, groups=cells, bias=False)
        self.separate_local_aggregation_layer = nn.Sequential(per_cell, nn.BatchNorm1d(width), nn.ReLU())
        self.post_mlps = fully_connected(width, settings.post_mlps, as_conv=True)
        kaiming_(self)

    def forward(self, points: Tensor, features: Tensor, starts: Tensor, centres: Tensor, used: Tensor | None) -> Tensor:
        vectors = self.describe_cells(points, features, starts, centres, used)
        return self.post_mlps(self.separate_local_aggregation_layer(vectors))[0].T

    def describe_cells(
        self, points: Tensor, features: Tensor, starts: Tensor, centres: Tensor, used: Tensor | None
    ) -> Tensor:
        """`[cells, centres in use, c_in + offset_channels]`. An empty cell is zeros."""
        raise NotImplementedError


class _Interpolating(_Cube):
    """A cell has the features of the three points nearest to its middle, within twice the cube, and their offsets."""

    offset_channels = 9

    def describe_cells(
        self, points: Tensor, features: Tensor, starts: Tensor, centres: Tensor, used: Tensor | None
    ) -> Tensor:
        reach = self.settings.max_neighbor_distance
        limit = _MOST_CANDIDATES
        if self.settings.neighbor_nsample > 0:
            limit = min(limit, self.settings.neighbor_nsample)
        doubled_cubes = functional.pad(functional.pad(centres, (0, 3), value=4 * reach), (0, 1))
        candidates, _ = box_query(points, starts, doubled_cubes, limit)

        steps = [
            [(cell + 0.5) * 2 * reach / count - reach for cell in range(count)]
            for count in self.settings.num_local_voxel
        ]
        middles = used_rows(centres, used)[:, None] + constant(list(itertools.product(*steps)), like=centres)
        count, cells, _ = middles.shape
        owners = torch.arange(count * cells, device=middles.device) // cells
        rows = three_nearest(points, used_rows(candidates, used), middles.flatten(0, 1), owners)

        rows = rows.view(count, cells, 3).transpose(0, 1)
        offsets = (middles.transpose(0, 1)[:, :, None] - group_valid_rows(points, rows)).where(rows[..., None] >= 0, 0)
        return torch.cat([interpolate(features, rows, offsets), offsets.flatten(2)], dim=2)


class _FirstPoint(_Cube):
    """A cell has the first point in it: its offset from the centre, and its features."""

    offset_channels = 3

    def describe_cells(
        self, points: Tensor, features: Tensor, starts: Tensor, centres: Tensor, used: Tensor | None
    ) -> Tensor:
        cube = self.settings
        rows = used_rows(
            first_in_cells(points, starts, centres, cube.max_neighbor_distance, cube.num_local_voxel), used
        ).T
        if 0 < cube.neighbor_nsample < len(rows):  # only the cells that are filled first
            last_rows = rows.where(rows >= 0, len(points)).sort(dim=0).values[cube.neighbor_nsample - 1]
            rows = rows.where(rows <= last_rows, -1)
        offsets = (group_valid_rows(points, rows) - used_rows(centres, used)).where(rows[..., None] >= 0, 0)
        return torch.cat([offsets, group_valid_rows(features, rows)], dim=2)


class _CellConv(nn.Conv1d):
    """A 1 x 1 convolution with a group for each cell, as one batched product that reads its input where it lies."""

    def forward(self, input: Tensor) -> Tensor:
        """`[cells, centres, C]` -> `[1, out_channels, centres]`."""
        return (self.weight.view(self.groups, -1, input.shape[2]) @ input.mT).flatten(0, 1)[None]
