"""Features at arbitrary points, pooled from the voxels or points around each.

The points at which features are wanted are the *centres*: keypoints, or the grid points of proposals. Each has a fixed
number of *slots* for its neighbours. A small network runs on every slot, and the maximum over the slots is kept.
"""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from pcdet import sparse
from pcdet.config.settings import Settings
from pcdet.models.layers.blocks import kaiming_
from pcdet.ops import VoxelGrid
from pcdet.ops.neighbours import ball_query, group_valid_rows, voxel_query
from pcdet.sparse.fused_norm import is_hooked
from pcdet.sparse.single_row import safe_for_batch_norm

_FAR = 1 << 24  # cells; beyond any grid


class BallQuerySettings(Settings):
    """How to pool the neighbours within several radii. Each list has one entry for each radius."""

    mlps: tuple[tuple[PositiveInt, ...], ...] = Field(min_length=1)
    """For each radius, the output channels of each layer of the network that runs on the neighbours."""
    pool_radius: tuple[PositiveFloat, ...]
    """The radii within which neighbours are pooled, in metres."""
    nsample: tuple[PositiveInt, ...]
    """For each radius, the most neighbours to pool. They are the first that are found, not the nearest."""
    pool_method: Literal["max_pool"] = "max_pool"
    """How the neighbours are merged. Only their maximum is implemented."""
    name: Literal["StackSAModuleMSG"] = "StackSAModuleMSG"
    """OpenPCDet's name for set abstraction."""

    @property
    def channels(self) -> int:
        """The channels of the pooled features: those of all radii, side by side."""
        return sum(widths[-1] for widths in self.mlps)

    def _lists(self) -> list[Sequence[object]]:
        """The fields that have an entry for each radius."""
        return [self.mlps, self.pool_radius, self.nsample]

    @model_validator(mode="after")
    def _one_entry_per_radius(self) -> "BallQuerySettings":
        lengths = {len(entries) for entries in self._lists()}
        if len(lengths) > 1 or not all(self.mlps):
            raise ValueError("each list needs one entry for each POOL_RADIUS")
        return self


class VoxelQuerySettings(BallQuerySettings):
    """How to pool the voxels of one stage by voxel queries, which search a window of cells around each centre."""

    mlps: tuple[tuple[PositiveInt, PositiveInt], ...] = Field(min_length=1)
    """For each radius, two numbers of channels: those in which neighbours are pooled, and those of the output."""
    query_ranges: tuple[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt], ...]
    """For each radius, how many of the stage's cells are searched to either side, along z, y and x."""

    def _lists(self) -> list[Sequence[object]]:
        return [*super()._lists(), self.query_ranges]


def voxel_centres(x: sparse.SparseConvTensor, grid: VoxelGrid, stride: int) -> Tensor:
    """Where the rows of a backbone stage lie.

    Args:
        x: The stage's output, with three axes.
        grid: The voxels of the backbone's input.
        stride: How many of those voxels one cell of the stage spans, along each axis.

    Returns:
        `[rows, 3]`: x, y and z of each cell's centre, in metres in the LiDAR frame.
    """
    cells_zyx = x.indices[:, 1:].float().unbind(1)
    columns = []
    for axis, cells in enumerate(reversed(cells_zyx)):
        cell_size = float(np.float32(grid.voxel_size[axis]) * stride)  # rounded as a product of float32 tensors is
        columns.append((cells + 0.5) * cell_size + grid.point_range[axis])
    return torch.stack(columns, dim=1)


class SetAbstraction(nn.Module):
    """PointNet++'s set abstraction, with several radii.

    For each radius, a small network sees each neighbour's offset from the centre and its features. The maxima over the
    neighbours are put side by side.

    Args:
        settings: The radii, and the slots and the network for each.
        c_in: The channels of the points' features.
    """

    def __init__(self, settings: BallQuerySettings, c_in: int) -> None:
        super().__init__()
        self.settings = settings
        self.mlps = nn.ModuleList(_SlotNetwork(*_pointwise_layers((3 + c_in, *widths))) for widths in settings.mlps)
        kaiming_(self.mlps)

    def forward(
        self, points: Tensor, features: Tensor, starts: Tensor, centres: Tensor, used: Tensor | None = None
    ) -> Tensor:
        """Pool the points around each centre.

        Args:
            points: `[P, 3]` in metres, frame after frame. One that is not finite is left out.
            features: `[P, c_in]`.
            starts: int64 `[B + 1]`: each frame's first row, and then P.
            centres: `[B, Q, 3]` in metres.
            used: The rows among the `B * Q` centres that are no padding. None means all.

        Returns:
            `[centres in use, settings.channels]`.
        """
        queries = zip(self.settings.pool_radius, self.settings.nsample, strict=True)
        neighbours = [used_rows(ball_query(points, starts, centres, *query), used) for query in queries]
        return self.pool(points, features, used_rows(centres, used), neighbours)

    def pool(self, points: Tensor, features: Tensor, centres: Tensor, neighbours: Sequence[Tensor]) -> Tensor:
        """`[N, settings.channels]` at `centres: [N, 3]`, from their neighbours' rows `[N, slots]` for each radius."""
        pooled = []
        for mlp, rows in zip(self.mlps, neighbours, strict=True):
            maxima = mlp(_offsets(points, rows, centres), features, rows).max(3).values  # [1, C, N]
            pooled.append(maxima[0].T)
        return torch.cat(pooled, dim=1)


def used_rows(values: Tensor, used: Tensor | None) -> Tensor:
    """`[B, Q, ...]` -> `[N, ...]`: the values of the centres at the rows `used`, or of all."""
    values = values.flatten(0, 1)
    return values if used is None else values[used]


class VoxelPool(nn.Module):
    """Voxel R-CNN's pooling: a set abstraction over the voxels of a backbone stage, made cheaper in two ways.

    Neighbours are searched for only in the nearby cells. And the first layer is split in two, so that the features'
    half runs once on each voxel, and only the offsets' half on every slot.

    Args:
        settings: The radii, and the window, the slots and the channels for each.
        c_in: The channels of the stage.
        grid: The voxels of the backbone's input.
        stride: How many of those voxels one cell of the stage spans, along each axis.
    """

    def __init__(self, settings: VoxelQuerySettings, c_in: int, grid: VoxelGrid, stride: int) -> None:
        super().__init__()
        self.settings = settings
        self.grid = grid
        self.stride = stride
        self.mlps_in = nn.ModuleList()  # on each voxel's features
        self.mlps_pos = nn.ModuleList()  # on each slot's offset
        self.mlps_out = nn.ModuleList()  # on each centre's maximum
        for width, c_out in settings.mlps:
            self.mlps_in.append(nn.Sequential(nn.Conv1d(c_in, width, 1, bias=False), nn.BatchNorm1d(width)))
            self.mlps_pos.append(nn.Sequential(nn.Conv2d(3, width, 1, bias=False), nn.BatchNorm2d(width)))
            output_conv = nn.Conv1d(width, c_out, 1, bias=False)
            self.mlps_out.append(nn.Sequential(output_conv, nn.BatchNorm1d(c_out), nn.ReLU()))
        kaiming_(self)

    def forward(self, x: sparse.SparseConvTensor, centres: Tensor) -> Tensor:
        """Pool the voxels around each centre.

        Args:
            x: The stage's output, with features `[rows, c_in]` and three axes.
            centres: `[B, Q, 3]` in metres in the LiDAR frame. They may be outside the grid.

        Returns:
            `[B * Q, settings.channels]`.
        """
        x = x.coalesce("mean")  # the query needs one row for each site, in the order of the keys
        keys = x._sites().keys
        shape = tuple(x.spatial_shape)
        points = voxel_centres(x, self.grid, self.stride)
        cells = self._cells(centres)
        centres = centres.flatten(0, 1)

        pooled = []
        queries = zip(self.settings.query_ranges, self.settings.pool_radius, self.settings.nsample, strict=True)
        for scale, (reach, radius, slots) in enumerate(queries):
            rows = voxel_query(keys, shape, points, cells, centres, reach, radius, slots)
            pooled.append(self._pool(scale, x.features, rows, _offsets(points, rows, centres)))
        return torch.cat(pooled, dim=1)

    def _pool(self, scale: int, features: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
        """`[B * Q, out]` for the radius numbered `scale`, from its neighbours' `rows: [B * Q, slots]` and offsets."""
        # The convolution is applied as a matrix product, which takes any number of voxels, even none.
        conv, norm = self.mlps_in[scale].children()
        weight = conv.get_parameter("weight")[..., 0]
        voxel_terms = norm(safe_for_batch_norm(features @ weight.T))

        offset_terms = self.mlps_pos[scale](_as_image(offsets))  # [1, C, B * Q, slots]
        slot_features = offset_terms + group_valid_rows(voxel_terms, rows).permute(2, 0, 1)
        maxima = slot_features.max(3).values.relu()  # the ReLU commutes with the maximum, and is cheaper after it
        return self.mlps_out[scale](maxima)[0].T

    def _cells(self, centres: Tensor) -> Tensor:
        """`[B, Q, 3]` metres -> int64 `[B * Q, 4]`: the frame, z, y and x of the stage's cell that holds each."""
        columns = []
        for axis in (2, 1, 0):
            from_corner = centres[..., axis] - self.grid.point_range[axis]
            columns.append((from_corner / self.grid.voxel_size[axis]).floor())
        # A diverged proposal may be huge or NaN, and converting that to an integer is undefined.
        voxels = torch.stack(columns, dim=2).nan_to_num(-_FAR).clamp(-_FAR, _FAR).long()
        cells = voxels // self.stride

        frame_count, centre_count, _ = cells.shape
        frames = torch.arange(frame_count, device=cells.device)[:, None, None].expand(-1, centre_count, 1)
        return torch.cat([frames, cells], dim=2).flatten(0, 1)


class _SlotNetwork(nn.Sequential):
    """The network that runs on each neighbour's offset and features.

    Its first layer is linear. So wide features go through their part of it once for each point, and only the narrower
    result is gathered for every slot. The gathered features, which would be the largest tensor, never exist.
    """

    def forward(self, offsets: Tensor, features: Tensor, rows: Tensor) -> Tensor:  # type: ignore[override]
        """`[1, C, Q, slots]`, from `offsets: [Q, slots, 3]` and the `rows: [Q, slots]` of `features: [P, c_in]`."""
        first, *others = self
        is_plain = type(first) is nn.Conv2d and first.bias is None and not is_hooked(first)
        if not is_plain or features.shape[1] < first.get_parameter("weight").shape[0]:
            return super().forward(_as_image(torch.cat([offsets, group_valid_rows(features, rows)], dim=2)))

        offset_weight, feature_weight = first.get_parameter("weight").flatten(1).T.split([3, features.shape[1]])
        feature_terms = group_valid_rows(features @ feature_weight, rows)
        terms = feature_terms.flatten(0, 1).addmm(offsets.flatten(0, 1), offset_weight)
        x = _as_image(terms.view_as(feature_terms))
        for layer in others:
            x = layer(x)
        return x


def _pointwise_layers(widths: Sequence[int]) -> list[nn.Module]:
    """Blocks of 1x1 convolution, BatchNorm and ReLU, from the first of these channels to the last."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in itertools.pairwise(widths):
        layers.append(nn.Conv2d(in_channels, out_channels, 1, bias=False))
        layers.append(nn.BatchNorm2d(out_channels))
        layers.append(nn.ReLU())
    return layers


def _offsets(points: Tensor, rows: Tensor, centres: Tensor) -> Tensor:
    """`[Q, slots, 3]` metres: from each of `centres: [Q, 3]` to its neighbours, or zeros where it has none."""
    offsets = group_valid_rows(points, rows) - centres[:, None]
    return offsets.where(rows[..., None] >= 0, 0)


def _as_image(grouped: Tensor) -> Tensor:
    """`[Q, slots, C]` -> `[1, C, Q, slots]`. As rows, the many equal slots would cost BatchNorm its precision."""
    return grouped.permute(2, 0, 1)[None].contiguous()
