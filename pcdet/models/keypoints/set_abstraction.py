"""Summarises a scene in the features of a few keypoints."""

from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, keeps_forward_of, register
from pcdet.models.keypoints.sectors import SectorSettings, near_rois, sample_by_sector
from pcdet.models.layers.grouping import BallQuerySettings, used_rows, voxel_centres
from pcdet.models.layers.vector_pool import VectorPoolSettings, chosen_by_name, pooling_layer
from pcdet.models.layout import Layout, Stage
from pcdet.models.point_rows import PointRows
from pcdet.ops.neighbours import farthest_points, group_valid_rows


class _SourceSettings(config.Settings):
    downsample_factor: PositiveInt | None = None
    """The stage's stride. It is worked out if the key is absent, and checked if it is present."""
    filter_neighbor_with_roi: bool = False
    """Whether only the points near a RoI are pooled."""
    radius_of_neighbor_with_roi: NonNegativeFloat = 2.4
    """How far those may be from the sphere around a RoI, in metres."""


class FeatureSourceSettings(BallQuerySettings, _SourceSettings):
    """How keypoints pool one source of features by set abstraction: the scan, or a stage of the backbone."""

    input_channels: PositiveInt | None = None
    """The stage's width. It is worked out if the key is absent, and checked if it is present."""


class VectorSourceSettings(VectorPoolSettings, _SourceSettings):
    """How keypoints pool one source of features by vector pooling."""

    input_channels: PositiveInt | None = None
    """The default of NUM_REDUCED_CHANNELS. It need not be the stage's width, and in some of OpenPCDet's is not."""

    def reduced_channels(self, c_in: int) -> int:
        return super().reduced_channels(self.input_channels or c_in)


Source = Annotated[
    FeatureSourceSettings | VectorSourceSettings, chosen_by_name(FeatureSourceSettings, VectorSourceSettings)
]


@register("PFE")
class VoxelSetAbstraction(Component):
    """Gathers the features of a whole scene at a few keypoints (PV-RCNN; Shi et al., 2020).

    Farthest point sampling spreads K keypoints over each scan. Each takes the bird's-eye map's features at its place,
    and pools the raw points and the voxels of several backbone stages around it. A second stage then pools these
    keypoints, which are far fewer than the voxels.

    It gives `keypoints`, `[B, K, 3]`, all that they gathered as `point_features_before_fusion`, and that after a linear
    layer as `point_features`, `[B * K, NUM_OUTPUT_FEATURES]`.

    PV-RCNN++ samples only near the RoIs, and so runs after the dense head. Its frames have different numbers of
    keypoints, which it gives as `point_coords`, `[N, 4]`.
    """

    class Settings(config.Settings):
        """The keys of VoxelSetAbstraction."""

        point_source: Literal["raw_points"] = "raw_points"
        """The keypoints are points of the scan."""
        sample_method: Literal["FPS", "SPC"] = "FPS"
        """Farthest point sampling over the whole scan, or by sectors over the points near the RoIs."""
        spc_sampling: SectorSettings = SectorSettings()
        """The sectors, and how near that is."""
        num_keypoints: int = Field(ge=2)
        """The number of keypoints in each frame. Under `SPC` there may be a few more, or far fewer."""
        num_output_features: PositiveInt
        """The width of the keypoints' fused features."""
        features_source: tuple[str, ...] = Field(min_length=1)
        """What the keypoints gather: any of `bev`, `raw_points` and the backbone's stages, such as `x_conv3`."""
        sa_layer: dict[str, Source] = {}  # noqa: RUF012  (pydantic copies defaults)
        """How each source other than `bev` is pooled, by its name."""

    needs: tuple[str, ...] = ("points",)
    gives: tuple[str, ...] = ("keypoints", "point_features_before_fusion", "point_features")

    def __init__(self, settings: Settings, layout: Layout) -> None:
        pooled_channels = _pooled_channels(settings, layout)
        point_key = "keypoints" if settings.sample_method == "FPS" else "point_coords"
        output = layout.replace(keypoint_channels=(pooled_channels, settings.num_output_features), point_key=point_key)
        if keeps_forward_of(self, VoxelSetAbstraction):  # the map is only read
            output = output.replace(scattered=layout.scattered)
        super().__init__(output)
        self.settings = settings
        if settings.sample_method == "SPC":
            self.gives = tuple(point_key if key == "keypoints" else key for key in self.gives)
        self._stages = [name for name in settings.features_source if name not in ("bev", "raw_points")]

        self.SA_layers = nn.ModuleList()
        for name in self._stages:
            stage = _checked_stage(name, settings.sa_layer[name], layout)
            self.SA_layers.append(pooling_layer(settings.sa_layer[name], stage.channels))
        if "raw_points" in settings.features_source:
            self.SA_rawpoints = pooling_layer(settings.sa_layer["raw_points"], layout.point_channels - 3)
        self.vsa_point_feature_fusion = nn.Sequential(
            nn.Linear(pooled_channels, settings.num_output_features, bias=False),
            nn.BatchNorm1d(settings.num_output_features),
            nn.ReLU(),
        )

        if "bev" in settings.features_source:
            self.needs += ("spatial_features",)
        if self._stages:
            self.needs += ("multi_scale_3d_features",)
        sources = [settings.sa_layer[name] for name in settings.features_source if name != "bev"]
        if settings.sample_method == "SPC" or any(source.filter_neighbor_with_roi for source in sources):
            self.needs += ("rois", "roi_labels")

    def forward(self, batch: Batch) -> Batch:
        batch_size = batch["batch_size"]
        scan = PointRows.of_rows(batch["points"], batch_size)
        keypoints, used = self._sample(batch, scan)

        def pool(name: str, layer: nn.Module, points: PointRows, features: Tensor) -> Tensor:
            source = self.settings.sa_layer[name]
            xyz = points.xyz
            if source.filter_neighbor_with_roi:  # the others are hidden, since dropping them would be a host read
                is_near = near_rois(points, batch["rois"], batch["roi_labels"], source.radius_of_neighbor_with_roi)
                xyz = xyz.where(is_near[:, None], torch.inf)
            return layer(xyz, features, points.starts, keypoints, used)

        parts = []
        if "bev" in self.settings.features_source:
            parts.append(used_rows(self._interpolate_map(batch["spatial_features"], keypoints), used))
        if "raw_points" in self.settings.features_source:
            parts.append(pool("raw_points", self.SA_rawpoints, scan, batch["points"][:, 4:]))
        for name, layer in zip(self._stages, self.SA_layers, strict=True):
            voxels = batch["multi_scale_3d_features"][name]
            centres = voxel_centres(voxels, self.layout.grid, self.layout.stages[name].stride)
            parts.append(pool(name, layer, PointRows(centres, voxels.indices[:, 0], batch_size), voxels.features))

        pooled = torch.cat(parts, dim=1)
        if used is None:
            batch["keypoints"] = keypoints
        else:
            batch["point_coords"] = PointRows.of_frames(keypoints).coords[used]
        batch["point_features_before_fusion"] = pooled
        batch["point_features"] = self.vsa_point_feature_fusion(pooled)
        return batch

    def _sample(self, batch: Batch, scan: PointRows) -> tuple[Tensor, Tensor | None]:
        """The keypoints `[B, K, 3]`, and if some of those are padding, the rows of the others among all `B * K`."""
        count = self.settings.num_keypoints
        if self.settings.sample_method == "FPS":
            return group_valid_rows(scan.xyz, farthest_points(scan.xyz, scan.starts, count)), None
        sectors = self.settings.spc_sampling
        is_near = near_rois(scan, batch["rois"], batch["roi_labels"], sectors.sample_radius_with_roi)
        return sample_by_sector(scan, is_near, sectors.num_sectors, count, least=1 + self.training)  # for BatchNorm

    def _interpolate_map(self, maps: Tensor, keypoints: Tensor) -> Tensor:
        """Read `maps`, `[B, C, y, x]`, bilinearly at `keypoints`, `[B, K, 3]`. Returns `[B, K, C]`."""
        batch_size, _, height, width = maps.shape
        x, x_weights = self._neighbouring_cells(keypoints, axis=0, size=width)
        y, y_weights = self._neighbouring_cells(keypoints, axis=1, size=height)
        frame = torch.arange(batch_size, device=maps.device)[:, None, None, None]
        rows = (frame * height + y[..., None]) * width + x[:, :, None]  # [B, K, 2, 2]
        corners = group_valid_rows(maps.permute(0, 2, 3, 1).flatten(0, 2), rows)
        weights = y_weights[..., None] * x_weights[:, :, None]
        return (corners * weights[..., None]).sum((2, 3))

    def _neighbouring_cells(self, keypoints: Tensor, axis: int, size: int) -> tuple[Tensor, Tensor]:
        """The two cells around each keypoint along an axis, and their weights, each `[B, K, 2]`.

        As in OpenPCDet, the weights come from the clamped cells, and there is no half-cell shift.
        """
        grid = self.layout.grid
        place = (keypoints[..., axis] - grid.point_range[axis]) / grid.voxel_size[axis] / self.layout.stride
        cell = place.nan_to_num(0).floor()
        low = cell.clamp(0, size - 1)
        high = (cell + 1).clamp(0, size - 1)
        return torch.stack([low, high], dim=2).long(), torch.stack([high - place, place - low], dim=2)


def _pooled_channels(settings: VoxelSetAbstraction.Settings, layout: Layout) -> int:
    """The width of all that a keypoint gathers."""
    channels = 0
    if "bev" in settings.features_source:
        channels += layout.channels
    for name in settings.features_source:
        if name == "bev":
            continue
        if name not in settings.sa_layer:
            raise ConfigError(f"MODEL.PFE.SA_LAYER lacks {name}", fix="add it, or take it out of FEATURES_SOURCE")
        channels += settings.sa_layer[name].channels
    return channels


def _checked_stage(name: str, source: _SourceSettings, layout: Layout) -> Stage:
    """The backbone's stage of that name, if it is what the config says it is."""
    stage = layout.stage(name, "MODEL.PFE.FEATURES_SOURCE")
    has_other_width = isinstance(source, FeatureSourceSettings) and source.input_channels not in (None, stage.channels)
    if source.downsample_factor not in (None, stage.stride) or has_other_width:
        problem = f"MODEL.PFE.SA_LAYER.{name}: that stage has stride {stage.stride} and {stage.channels} channels"
        raise ConfigError(problem, fix="remove DOWNSAMPLE_FACTOR and INPUT_CHANNELS")
    return stage
