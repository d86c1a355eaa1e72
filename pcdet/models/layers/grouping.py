"""Features at arbitrary points, pooled from the voxels or points around each."""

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
from pcdet.ops.neighbours import ball_query, group_rows, voxel_query
from pcdet.sparse.single_row import safe_for_batch_norm

_FAR = 1 << 24  # cells; beyond any grid


class BallQuerySettings(Settings):
    """One entry for each radius."""

    mlps: tuple[tuple[PositiveInt, ...], ...] = Field(min_length=1)
    pool_radius: tuple[PositiveFloat, ...]
    nsample: tuple[PositiveInt, ...]
    pool_method: Literal["max_pool"] = "max_pool"

    @property
    def channels(self) -> int:
        return sum(widths[-1] for widths in self.mlps)

    @model_validator(mode="after")
    def _one_entry_per_radius(self) -> "BallQuerySettings":
        lists = self.mlps, self.pool_radius, self.nsample, getattr(self, "query_ranges", self.mlps)
        if len(set(map(len, lists))) > 1 or not all(self.mlps):
            raise ValueError("each list needs one entry for each POOL_RADIUS")
        return self


class Windows(BallQuerySettings):
    mlps: tuple[tuple[PositiveInt, PositiveInt], ...] = Field(min_length=1)
    query_ranges: tuple[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt], ...]  # cells along z, y and x


def voxel_centres(x: sparse.SparseConvTensor, grid: VoxelGrid, stride: int) -> Tensor:
    """`[rows, 3]` metres."""
    z, y, along = x.indices[:, 1:].float().unbind(1)
    axes = zip((along, y, z), grid.voxel_size, grid.point_range, strict=False)
    return torch.stack([(cell + 0.5) * _single(size, stride) + low for cell, size, low in axes], dim=1)


def _single(size: float, stride: int) -> float:
    return float(np.float32(size) * stride)


def _as_image(grouped: Tensor) -> Tensor:
    """`[Q, slots, C]` -> `[1, C, Q, slots]`. As rows, the many equal slots would cost BatchNorm its precision."""
    return grouped.permute(2, 0, 1)[None].contiguous()


def _offsets(points: Tensor, rows: Tensor, centres: Tensor) -> Tensor:
    return (group_rows(points, rows) - centres[:, None]).where(rows[..., None] >= 0, 0)


class SetAbstraction(nn.Module):
    """PointNet++'s: for each radius, a small network on the first points within it, then their maximum."""

    def __init__(self, settings: BallQuerySettings, c_in: int) -> None:
        super().__init__()
        self.settings = settings
        self.mlps = kaiming_(nn.ModuleList(_pointwise_stack((3 + c_in, *widths)) for widths in settings.mlps))

    def forward(self, points: Tensor, features: Tensor, starts: Tensor, centres: Tensor) -> Tensor:
        """`points: [P, 3]` with `features: [P, C]`, around `centres: [B, Q, 3]` -> `[B * Q, channels]`."""
        pooled = []
        for mlp, radius, slots in zip(self.mlps, self.settings.pool_radius, self.settings.nsample, strict=True):
            rows = ball_query(points, starts, centres, radius, slots).flatten(0, 1)
            grouped = torch.cat([_offsets(points, rows, centres.flatten(0, 1)), group_rows(features, rows)], dim=2)
            pooled.append(mlp(_as_image(grouped)).max(3).values[0].T)
        return torch.cat(pooled, dim=1)


def _pointwise_stack(widths: Sequence[int]) -> nn.Sequential:
    convs = (nn.Conv2d(c_in, c_out, 1, bias=False) for c_in, c_out in itertools.pairwise(widths))
    return nn.Sequential(*(layer for conv in convs for layer in (conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())))


class VoxelPool(nn.Module):
    """Voxel R-CNN's: the features' layer runs once on all voxels, and only the offsets' on every slot."""

    def __init__(self, settings: Windows, c_in: int, grid: VoxelGrid, stride: int) -> None:
        super().__init__()
        self.settings, self.grid, self.stride = settings, grid, stride
        self.mlps_in, self.mlps_pos, self.mlps_out = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for width, c_out in settings.mlps:
            self.mlps_in.append(nn.Sequential(nn.Conv1d(c_in, width, 1, bias=False), nn.BatchNorm1d(width)))
            self.mlps_pos.append(_pointwise_stack((3, width))[:2])
            self.mlps_out.append(
                nn.Sequential(nn.Conv1d(width, c_out, 1, bias=False), nn.BatchNorm1d(c_out), nn.ReLU())
            )
        kaiming_(self)

    def forward(self, x: sparse.SparseConvTensor, centres: Tensor) -> Tensor:
        """Around `centres: [B, Q, 3]` -> `[B * Q, channels]`."""
        x, settings, pooled = x.coalesce("mean"), self.settings, []
        points, cells, centres = voxel_centres(x, self.grid, self.stride), self._cells(centres), centres.flatten(0, 1)
        keys, shape = x._sites().keys, tuple(x.spatial_shape)
        for i, query in enumerate(zip(settings.query_ranges, settings.pool_radius, settings.nsample, strict=True)):
            rows, (conv, norm) = voxel_query(keys, shape, points, cells, centres, *query), self.mlps_in[i].children()
            features = norm(safe_for_batch_norm(x.features @ conv.get_parameter("weight")[..., 0].T))
            slots = self.mlps_pos[i](_as_image(_offsets(points, rows, centres))) + group_rows(features, rows).permute(
                2, 0, 1
            )
            pooled.append(self.mlps_out[i](slots.max(3).values.relu())[0].T)
        return torch.cat(pooled, dim=1)

    def _cells(self, centres: Tensor) -> Tensor:
        """`[B * Q, 4]`: frame, z, y, x."""
        low, size = self.grid.point_range, self.grid.voxel_size
        axes = [((centres[..., axis] - low[axis]) / size[axis]).floor() for axis in (2, 1, 0)]
        cells = torch.stack(axes, dim=2).nan_to_num(-_FAR).clamp(-_FAR, _FAR).long() // self.stride
        frames = torch.arange(len(cells), device=cells.device)[:, None, None].expand(-1, cells.shape[1], 1)
        return torch.cat([frames, cells], dim=2).flatten(0, 1)
