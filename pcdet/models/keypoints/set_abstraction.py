from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, Layout, register
from pcdet.models.layers.grouping import BallQuerySettings, SetAbstraction, voxel_centres
from pcdet.ops.neighbours import farthest_points, frame_starts, group_rows


class SourceSettings(BallQuerySettings):
    downsample_factor: PositiveInt | None = None  # these two are worked out if absent, and checked if present
    input_channels: PositiveInt | None = None


@register("PFE")
class VoxelSetAbstraction(Component):
    """Shi et al., 2020: a few evenly spread points gather features from the map, the scan and each voxel stage."""

    class Settings(config.Settings):
        point_source: Literal["raw_points"] = "raw_points"
        sample_method: Literal["FPS"] = "FPS"
        num_keypoints: int = Field(ge=2)
        num_output_features: PositiveInt
        features_source: tuple[str, ...] = Field(min_length=1)
        sa_layer: dict[str, SourceSettings] = {}  # noqa: RUF012  (pydantic copies defaults)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        pooled = [name for name in settings.features_source if name != "bev"]
        if missing := [name for name in pooled if name not in settings.sa_layer]:
            raise ConfigError(f"MODEL.PFE.SA_LAYER lacks {missing[0]}", fix="add it, or take it out of FEATURES_SOURCE")
        width = sum(settings.sa_layer[name].channels for name in pooled) + layout.channels * (
            "bev" in settings.features_source
        )
        super().__init__(
            layout.replace(keypoint_channels=(width, settings.num_output_features), scattered=layout.scattered)
        )
        self.settings, self._stages = settings, [name for name in pooled if name != "raw_points"]
        self.SA_layers = nn.ModuleList()
        for name in self._stages:
            own, stage = settings.sa_layer[name], layout.stage(name, "MODEL.PFE.FEATURES_SOURCE")
            if own.downsample_factor not in (None, stage.stride) or own.input_channels not in (None, stage.channels):
                problem = (
                    f"MODEL.PFE.SA_LAYER.{name}: that stage has stride {stage.stride} and {stage.channels} channels"
                )
                raise ConfigError(problem, fix="remove DOWNSAMPLE_FACTOR and INPUT_CHANNELS")
            self.SA_layers.append(SetAbstraction(own, stage.channels))
        if "raw_points" in pooled:
            self.SA_rawpoints = SetAbstraction(settings.sa_layer["raw_points"], layout.point_channels - 3)
        fusion = nn.Linear(width, settings.num_output_features, bias=False)
        self.vsa_point_feature_fusion = nn.Sequential(fusion, nn.BatchNorm1d(fusion.out_features), nn.ReLU())

    def forward(self, batch: Batch) -> Batch:
        frames, points, parts = batch["batch_size"], batch["points"], []
        starts, xyz = frame_starts(points[:, 0], frames), points[:, 1:4].contiguous()
        keypoints = group_rows(xyz, farthest_points(xyz, starts, self.settings.num_keypoints))
        if "bev" in self.settings.features_source:
            parts.append(self._from_map(batch["spatial_features"], keypoints))
        if "raw_points" in self.settings.features_source:
            parts.append(self.SA_rawpoints(xyz, points[:, 4:], starts, keypoints))
        for name, layer in zip(self._stages, self.SA_layers, strict=True):
            x = batch["multi_scale_3d_features"][name]
            centres = voxel_centres(x, self.layout.grid, self.layout.stages[name].stride)
            parts.append(layer(centres, x.features, frame_starts(x.indices[:, 0], frames), keypoints))
        batch["keypoints"], batch["point_features_before_fusion"] = keypoints, torch.cat(parts, dim=1)
        batch["point_features"] = self.vsa_point_feature_fusion(batch["point_features_before_fusion"])
        return batch

    def _from_map(self, maps: Tensor, keypoints: Tensor) -> Tensor:
        """Bilinear. As in OpenPCDet, the weights come from the clamped cells, and there is no half-cell shift."""
        (frames, _, height, width), grid = maps.shape, self.layout.grid

        def neighbours(axis: int, size: int) -> tuple[Tensor, Tensor]:
            place = (keypoints[..., axis] - grid.point_range[axis]) / grid.voxel_size[axis] / self.layout.stride
            low, high = ((place.nan_to_num(0).floor() + step).clamp(0, size - 1) for step in (0, 1))
            return torch.stack([low, high], dim=2).long(), torch.stack([high - place, place - low], dim=2)

        (x, along_x), (y, along_y) = neighbours(0, width), neighbours(1, height)
        frame = torch.arange(frames, device=maps.device)[:, None, None, None]
        corners = group_rows(
            maps.permute(0, 2, 3, 1).flatten(0, 2), (frame * height + y[..., None]) * width + x[:, :, None]
        )
        return (corners * (along_y[..., None] * along_x[:, :, None])[..., None]).sum((2, 3)).flatten(0, 1)
