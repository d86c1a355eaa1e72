"""Pillar encoders: a small PointNet over the points of each column of the grid."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, Layout, register
from pcdet.models.layers.blocks import BACKBONE_NORM
from pcdet.sparse.single_row import safe_for_batch_norm


class Pillars(NamedTuple):
    """Points grouped into V pillars: either padded, `[V, slots, C]`, or in one list, `[P, C]`."""

    points: Tensor
    coords: Tensor  # [V, 3] int32: frame, y, x
    means: Tensor  # [V, 3]
    present: Tensor | None  # [V, slots, 1] bool, if padded
    pool: Callable[[Tensor], Tensor]  # from a value for each point to each pillar's maximum
    spread: Callable[[Tensor], Tensor]  # from a value for each pillar to its points


class _PointLayer(nn.Module):
    def __init__(self, c_in: int, c_out: int, use_norm: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(c_in, c_out, bias=not use_norm)
        self.norm = nn.BatchNorm1d(c_out, **BACKBONE_NORM) if use_norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return self.norm(safe_for_batch_norm(self.linear(x))).relu()
        # As rows, the many equal padded slots would cost BatchNorm its precision on a CPU.
        return self.norm(self.linear(x).mT.contiguous()).relu().mT


class _PillarEncoder(Component):
    class Settings(config.Settings):
        inert_keys = ("USE_CLUSTER_XYZ",)  # OpenPCDet does not read it either

        num_filters: tuple[PositiveInt, ...] = Field(min_length=1)
        use_norm: bool = True
        with_distance: bool = False
        use_absolute_xyz: bool = Field(default=True, alias="USE_ABSLOTE_XYZ")  # OpenPCDet's spelling

    features: ClassVar[tuple[str, ...]] = ("raw", "from_mean", "from_centre")
    low: Tensor
    size: Tensor

    def __init__(self, settings: Settings, layout: Layout) -> None:
        *hidden, width = settings.num_filters
        super().__init__(layout.replace(channels=width))
        self.settings = settings
        if any(count % 2 for count in hidden):
            raise ConfigError("MODEL.VFE.NUM_FILTERS has an odd width before its last", fix="make it even")
        given = (
            layout.channels
            - 3 * (not settings.use_absolute_xyz)
            + 3 * (len(self.features) - 1)
            + settings.with_distance
        )
        # Half of a hidden layer's width is its own, and half its pillar's maximum.
        widths = zip((given, *hidden), (*(count // 2 for count in hidden), width), strict=True)
        self.pfn_layers = nn.ModuleList(_PointLayer(c_in, c_out, settings.use_norm) for c_in, c_out in widths)
        self.register_buffer("low", torch.tensor(layout.grid.point_range[:3], dtype=torch.float32), persistent=False)
        self.register_buffer("size", torch.tensor(layout.grid.voxel_size, dtype=torch.float32), persistent=False)

    def group(self, batch: Batch) -> Pillars:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Batch:
        return self.encode(self.group(batch), batch)

    def encode(self, pillars: Pillars, batch: Batch) -> Batch:
        x = self._describe(pillars)
        for layer in self.pfn_layers[:-1]:
            x = layer(x)
            x = torch.cat([x, pillars.spread(pillars.pool(x))], dim=-1)
        batch["pillar_features"], batch["pillar_coords"] = pillars.pool(self.pfn_layers[-1](x)), pillars.coords
        return batch

    def _describe(self, pillars: Pillars) -> Tensor:
        xyz, cells = pillars.points[..., :3], nn.functional.pad(pillars.coords[:, 1:].flip(1), (0, 1))
        known = {
            "raw": pillars.points[..., 0 if self.settings.use_absolute_xyz else 3 :],
            "from_mean": xyz - pillars.spread(pillars.means),
            "from_centre": xyz - pillars.spread(cells * self.size + (self.size / 2 + self.low)),
        }
        parts = [known[name] for name in self.features]
        x = torch.cat([*parts, xyz.norm(dim=-1, keepdim=True)] if self.settings.with_distance else parts, dim=-1)
        # Empty slots are zeroed only here. Checkpoints rely on their counting in BatchNorm and in the maximum.
        return x if pillars.present is None else x * pillars.present


@register("VFE")
class PillarVFE(_PillarEncoder):
    """PointPillars' encoder, on the voxeliser's padded pillars."""

    def __init__(self, settings: _PillarEncoder.Settings, layout: Layout) -> None:
        super().__init__(settings, layout.needing_voxels("PillarVFE").replace(depths=(1,)))

    def group(self, batch: Batch) -> Pillars:
        return self.pillars(batch["voxels"], batch["voxel_num_points"], batch["voxel_coords"])

    def pillars(self, points: Tensor, counts: Tensor, coords: Tensor) -> Pillars:
        slots, counts, coords = points.shape[1], counts[:, None], coords.int()
        return Pillars(
            points,
            coords=torch.cat([coords[:, :1], coords[:, 2:]], dim=1),
            means=points[..., :3].sum(1) / counts.clamp(min=1),
            present=(torch.arange(slots, device=points.device) < counts)[..., None],
            pool=lambda x: x.max(1).values,
            spread=lambda x: x[:, None].expand(-1, slots, -1),
        )


@register("VFE")
class DynPillarVFE(_PillarEncoder):
    """Groups the points itself, with no cap on their number and none on their height. It reads the device once."""

    def group(self, batch: Batch) -> Pillars:
        return self.pillars(*self.sort(batch["points"]))

    def sort(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`points: [P, 1 + C]` -> those in the grid `[N, C]`, each one's pillar `[N]`, and the pillars `[V, 3]`."""
        nx, ny, _ = self.layout.grid.cells
        x, y = ((points[:, 1:3] - self.low[:2]) / self.size[:2]).floor().unbind(1)
        inside = (x >= 0) & (x < nx) & (y >= 0) & (y < ny)  # false for NaN
        keys, order = ((points[:, 0].long() * ny + y.long()) * nx + x.long()).where(inside, -1).sort(stable=True)
        opens = keys.diff(prepend=keys.new_full((1,), -1)) != 0
        outside, count = torch.stack([(~inside).sum(), opens.sum()]).tolist()
        pillar = opens[outside:].cumsum(0) - 1
        keys = keys.new_empty(count).scatter_(0, pillar, keys[outside:])
        return (
            points[order[outside:], 1:],
            pillar,
            torch.stack([keys // (nx * ny), keys // nx % ny, keys % nx], 1).int(),
        )

    def pillars(self, points: Tensor, pillar: Tensor, coords: Tensor) -> Pillars:
        def reduce(values: Tensor, how: str) -> Tensor:
            """From zeros, which suits a maximum too: it is taken after a ReLU."""
            result = values.new_zeros(coords.shape[0], values.shape[1])
            return result.scatter_reduce(0, pillar[:, None].expand_as(values), values, how)

        sums = reduce(nn.functional.pad(points[:, :3], (0, 1), value=1), "sum")
        return Pillars(
            points,
            coords,
            means=sums[:, :3] / sums[:, 3:],
            present=None,
            pool=lambda x: reduce(x, "amax"),
            spread=lambda x: x.index_select(0, pillar),
        )


@register("VFE")
class DynamicPillarVFESimple2D(DynPillarVFE):
    """PillarNet's."""

    features = ("from_centre", "raw")
