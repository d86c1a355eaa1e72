"""Pillar encoders: a small PointNet over the points of each column of the grid."""

from typing import Any, ClassVar, cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layers.blocks import BACKBONE_NORM
from pcdet.models.layout import Layout
from pcdet.models.vfe.pillar_groups import ListedPillars, PaddedPillars, Pillars, SortedPoints, sort_into_cells
from pcdet.sparse.fused_norm import normalised_rows
from pcdet.sparse.single_row import safe_for_batch_norm


class _PointLayer(nn.Module):
    """A linear layer, BatchNorm and ReLU for each point of `[N, C]` or `[V, slots, C]`."""

    def __init__(self, in_channels: int, out_channels: int, use_norm: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=not use_norm)
        self.norm: nn.Module = nn.Identity()
        if use_norm:
            self.norm = nn.BatchNorm1d(out_channels, **BACKBONE_NORM)

    def forward(self, x: Tensor) -> Tensor:
        x = self.linear(x)
        if x.ndim == 2:
            return normalised_rows(self.norm, safe_for_batch_norm(x), relu=True)
        # As rows, the many equal padded slots would cost BatchNorm its precision on a CPU.
        return self.norm(x.mT.contiguous()).relu().mT


class PillarEncoder(Component):
    """What the pillar encoders share. A subclass says how points are grouped.

    Each point is described by its own features and by its offsets within the pillar. The same layers run on every
    point, and a pillar's features are the maximum over its points. It gives `pillar_features`, `[V, channels]`, and
    `pillar_coords`, `[V, 3]`.

    Attributes:
        features: What describes a point, in the order of the first layer's inputs.
    """

    class Settings(config.Settings):
        """The keys of a pillar encoder."""

        inert_keys = ("USE_CLUSTER_XYZ",)  # OpenPCDet does not read it either

        num_filters: tuple[PositiveInt, ...] = Field(min_length=1)
        """The width of each layer. The last is that of the pillars' features, and the others must be even."""
        use_norm: bool = True
        """Whether each layer has a BatchNorm. Without one it has a bias."""
        with_distance: bool = False
        """Whether a point's distance from the sensor, in metres, is a further input."""
        use_absolute_xyz: bool = Field(default=True, alias="USE_ABSLOTE_XYZ")
        """Whether a point's own x, y and z are inputs, besides its offsets. The key has OpenPCDet's spelling."""

    gives: tuple[str, ...] = ("pillar_features", "pillar_coords")
    features: ClassVar[tuple[str, ...]] = ("raw", "from_mean", "from_centre")
    low: Tensor
    size: Tensor

    def __init__(self, settings: Settings, layout: Layout) -> None:
        *hidden_widths, out_channels = settings.num_filters
        super().__init__(layout.replace(channels=out_channels))
        self.settings = settings
        if any(width % 2 for width in hidden_widths):
            raise ConfigError("MODEL.VFE.NUM_FILTERS has an odd width before its last", fix="make it even")

        self.pfn_layers = nn.ModuleList()
        in_channels = self._input_channels(layout.channels)
        for width in hidden_widths:
            # Half of a hidden layer's width is the point's, and half is its pillar's maximum.
            self.pfn_layers.append(_PointLayer(in_channels, width // 2, settings.use_norm))
            in_channels = width
        self.pfn_layers.append(_PointLayer(in_channels, out_channels, settings.use_norm))
        self.register_buffer("low", torch.tensor(layout.grid.point_range[:3], dtype=torch.float32), persistent=False)
        self.register_buffer("size", torch.tensor(layout.grid.voxel_size, dtype=torch.float32), persistent=False)

    def _input_channels(self, point_channels: int) -> int:
        offsets = len(self.features) - 1
        channels = point_channels + 3 * offsets
        if not self.settings.use_absolute_xyz:
            channels -= 3
        if self.settings.with_distance:
            channels += 1
        return channels

    def group(self, batch: Batch) -> Pillars:
        """Group a batch's points into pillars."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Batch:
        pillars = self.group(batch)
        x = self._describe_points(pillars)
        *hidden_layers, last_layer = self.pfn_layers
        for layer in hidden_layers:
            x = layer(x)
            x = torch.cat([x, pillars.spread(pillars.pool(x))], dim=-1)
        batch["pillar_features"] = pillars.pool(last_layer(x))
        if "pillar_coords" in self.gives:
            batch["pillar_coords"] = pillars.coords
        if "voxel_features" in self.gives:  # OpenPCDet's dynamic encoders give both forms, and its forks read either
            batch["voxel_features"] = batch["pillar_features"]
            batch["voxel_coords"] = as_voxel_coords(pillars.coords)
        return batch

    def _describe_points(self, pillars: Pillars) -> Tensor:
        """The first layer's input."""
        xyz = pillars.points[..., :3]
        raw = pillars.points
        if not self.settings.use_absolute_xyz:
            raw = raw[..., 3:]
        cells = as_voxel_coords(pillars.coords)[:, 1:].flip(1)  # x, y and z
        centres = cells * self.size + (self.size / 2 + self.low)
        descriptions = {
            "raw": raw,
            "from_mean": xyz - pillars.spread(pillars.means),
            "from_centre": xyz - pillars.spread(centres),
        }
        parts = [descriptions[name] for name in self.features]
        if self.settings.with_distance:
            parts.append(xyz.norm(dim=-1, keepdim=True))
        # Empty slots are zeroed only here. Checkpoints rely on their counting in BatchNorm and in the maximum.
        return pillars.without_padding(torch.cat(parts, dim=-1))


@register("VFE")
class PillarVFE(PillarEncoder):
    """Encodes the voxeliser's padded pillars (PointPillars; Lang et al., 2019).

    It reads `voxels`, `[V, slots, C]`, on a grid that is one cell high, and gives `pillar_features`, `[V, channels]`.
    """

    needs = ("voxels", "voxel_num_points", "voxel_coords")

    def __init__(self, settings: PillarEncoder.Settings, layout: Layout) -> None:
        super().__init__(settings, layout.needing_voxels("PillarVFE").replace(depths=(1,)))

    def group(self, batch: Batch) -> Pillars:
        return PaddedPillars(batch["voxels"], batch["voxel_num_points"], batch["voxel_coords"])


@register("VFE")
class DynPillarVFE(PillarEncoder):
    """Encodes pillars that it groups itself (dynamic voxelisation; Zhou et al., 2019).

    There is no cap on the number of points or on their height, and no padding. It reads `points`, `[P, 1 + C]`, and
    gives `pillar_features`, `[V, channels]`, also as `voxel_features` with a z of 0. Finding V reads the device once.
    """

    needs = ("points",)
    gives = ("pillar_features", "pillar_coords", "voxel_features", "voxel_coords")

    def __init__(self, settings: PillarEncoder.Settings, layout: Layout) -> None:
        super().__init__(settings, layout.needing_grid(type(self).__name__).replace(depth_for=_one_cell))

    def group(self, batch: Batch) -> Pillars:
        # An exported file without its ends is given its points sorted.
        sorted_points = cast(dict[str, Any], batch).get("sorted_points")
        if sorted_points is None:
            sorted_points = self.sort(batch["points"])
        return ListedPillars(sorted_points)

    def sort(self, points: Tensor) -> SortedPoints:
        """Sort a batch's `points`, `[P, 1 + C]`, into this encoder's pillars."""
        return sort_into_cells(points, self.layout.grid, axes=2)


@register("VFE")
class DynamicPillarVFESimple2D(DynPillarVFE):
    """The dynamic encoder without the offset from the pillar's mean (PillarNet; Shi, Li and Ma, 2022)."""

    features = ("from_centre", "raw")


def as_voxel_coords(coords: Tensor) -> Tensor:
    """`[V, 4]`: frame, z, y and x. The `[V, 3]` of pillars get a z of 0."""
    if coords.shape[1] == 4:
        return coords
    return torch.cat([coords[:, :1], torch.zeros_like(coords[:, :1]), coords[:, 1:]], dim=1)


def _one_cell(grid_depth: int) -> int:
    return 1
