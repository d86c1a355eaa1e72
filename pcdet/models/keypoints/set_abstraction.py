"""Summarises a scene in the features of a few keypoints."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, keeps_forward_of, register
from pcdet.models.layers.grouping import BallQuerySettings, SetAbstraction, voxel_centres
from pcdet.models.layout import Layout, Stage
from pcdet.ops.neighbours import farthest_points, frame_starts, group_valid_rows


class FeatureSourceSettings(BallQuerySettings):
    """How keypoints pool one source of features: the scan, or a stage of the backbone."""

    downsample_factor: PositiveInt | None = None
    """The stage's stride. It is worked out if the key is absent, and checked if it is present."""
    input_channels: PositiveInt | None = None
    """The stage's width. It is worked out if the key is absent, and checked if it is present."""


@register("PFE")
class VoxelSetAbstraction(Component):
    """Gathers the features of a whole scene at a few keypoints (PV-RCNN; Shi et al., 2020).

    Farthest point sampling spreads K keypoints over each scan. Each takes the bird's-eye map's features at its place,
    and pools the raw points and the voxels of several backbone stages around it. A second stage then pools these
    keypoints, which are far fewer than the voxels.

    It gives `keypoints`, `[B, K, 3]`, all that they gathered as `point_features_before_fusion`, and that after a linear
    layer as `point_features`, `[B * K, NUM_OUTPUT_FEATURES]`.
    """

    class Settings(config.Settings):
        """The keys of VoxelSetAbstraction."""

        point_source: Literal["raw_points"] = "raw_points"
        """The keypoints are points of the scan."""
        sample_method: Literal["FPS"] = "FPS"
        """The keypoints are chosen by farthest point sampling."""
        num_keypoints: int = Field(ge=2)
        """The number of keypoints in each frame."""
        num_output_features: PositiveInt
        """The width of the keypoints' fused features."""
        features_source: tuple[str, ...] = Field(min_length=1)
        """What the keypoints gather: any of `bev`, `raw_points` and the backbone's stages, such as `x_conv3`."""
        sa_layer: dict[str, FeatureSourceSettings] = {}  # noqa: RUF012  (pydantic copies defaults)
        """How each source other than `bev` is pooled, by its name."""

    needs: tuple[str, ...] = ("points",)
    gives = ("keypoints", "point_features_before_fusion", "point_features")

    def __init__(self, settings: Settings, layout: Layout) -> None:
        pooled_channels = _pooled_channels(settings, layout)
        output = layout.replace(keypoint_channels=(pooled_channels, settings.num_output_features))
        if keeps_forward_of(self, VoxelSetAbstraction):  # the map is only read
            output = output.replace(scattered=layout.scattered)
        super().__init__(output)
        self.settings = settings
        self._stages = [name for name in settings.features_source if name not in ("bev", "raw_points")]

        self.SA_layers = nn.ModuleList()
        for name in self._stages:
            stage = _checked_stage(name, settings.sa_layer[name], layout)
            self.SA_layers.append(SetAbstraction(settings.sa_layer[name], stage.channels))
        if "raw_points" in settings.features_source:
            self.SA_rawpoints = SetAbstraction(settings.sa_layer["raw_points"], layout.point_channels - 3)
        self.vsa_point_feature_fusion = nn.Sequential(
            nn.Linear(pooled_channels, settings.num_output_features, bias=False),
            nn.BatchNorm1d(settings.num_output_features),
            nn.ReLU(),
        )

        if "bev" in settings.features_source:
            self.needs += ("spatial_features",)
        if self._stages:
            self.needs += ("multi_scale_3d_features",)

    def forward(self, batch: Batch) -> Batch:
        batch_size = batch["batch_size"]
        points = batch["points"]
        xyz = points[:, 1:4].contiguous()
        starts = frame_starts(points[:, 0], batch_size)
        keypoints = group_valid_rows(xyz, farthest_points(xyz, starts, self.settings.num_keypoints))

        parts = []
        if "bev" in self.settings.features_source:
            parts.append(self._interpolate_map(batch["spatial_features"], keypoints))
        if "raw_points" in self.settings.features_source:
            parts.append(self.SA_rawpoints(xyz, points[:, 4:], starts, keypoints))
        for name, layer in zip(self._stages, self.SA_layers, strict=True):
            voxels = batch["multi_scale_3d_features"][name]
            centres = voxel_centres(voxels, self.layout.grid, self.layout.stages[name].stride)
            voxel_starts = frame_starts(voxels.indices[:, 0], batch_size)
            parts.append(layer(centres, voxels.features, voxel_starts, keypoints))

        pooled = torch.cat(parts, dim=1)
        batch["keypoints"] = keypoints
        batch["point_features_before_fusion"] = pooled
        batch["point_features"] = self.vsa_point_feature_fusion(pooled)
        return batch

    def _interpolate_map(self, maps: Tensor, keypoints: Tensor) -> Tensor:
        """Read `maps`, `[B, C, y, x]`, bilinearly at `keypoints`, `[B, K, 3]`. Returns `[B * K, C]`."""
        batch_size, _, height, width = maps.shape
        x, x_weights = self._neighbouring_cells(keypoints, axis=0, size=width)
        y, y_weights = self._neighbouring_cells(keypoints, axis=1, size=height)
        frame = torch.arange(batch_size, device=maps.device)[:, None, None, None]
        rows = (frame * height + y[..., None]) * width + x[:, :, None]  # [B, K, 2, 2]
        corners = group_valid_rows(maps.permute(0, 2, 3, 1).flatten(0, 2), rows)
        weights = y_weights[..., None] * x_weights[:, :, None]
        return (corners * weights[..., None]).sum((2, 3)).flatten(0, 1)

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


def _checked_stage(name: str, source: FeatureSourceSettings, layout: Layout) -> Stage:
    """The backbone's stage of that name, if it is what the config says it is."""
    stage = layout.stage(name, "MODEL.PFE.FEATURES_SOURCE")
    if source.downsample_factor not in (None, stage.stride) or source.input_channels not in (None, stage.channels):
        problem = f"MODEL.PFE.SA_LAYER.{name}: that stage has stride {stage.stride} and {stage.channels} channels"
        raise ConfigError(problem, fix="remove DOWNSAMPLE_FACTOR and INPUT_CHANNELS")
    return stage
