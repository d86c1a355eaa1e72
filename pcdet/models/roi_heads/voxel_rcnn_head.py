from typing import Literal

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import Layout, register
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.layers.grouping import VoxelPool, Windows
from pcdet.models.roi_heads.local_frame import grid_points
from pcdet.models.roi_heads.roi_head import RoIHead, RoIPrediction, Widths, initialise


class Pooling(config.Settings):
    grid_size: PositiveInt = 6
    pool_layers: dict[str, Windows] = Field(min_length=1)  # by the backbone's stage
    features_source: tuple[str, ...] | None = None  # by default all of those
    pre_mlp: Literal[True] = True

    @model_validator(mode="after")
    def _known_sources(self) -> "Pooling":
        if missing := [name for name in self.features_source or () if name not in self.pool_layers]:
            raise ValueError(f"POOL_LAYERS lacks {missing[0]}")
        return self


class GridPool(nn.ModuleList):
    """The voxel features around a grid of points in each RoI."""

    def __init__(self, settings: Pooling, layout: Layout, size: int) -> None:
        names = settings.features_source or tuple(settings.pool_layers)
        stages = [layout.stage(name, "MODEL.ROI_HEAD.ROI_GRID_POOL") for name in names]
        pairs = zip((settings.pool_layers[name] for name in names), stages, strict=True)
        super().__init__(VoxelPool(own, stage.channels, layout.grid, stage.stride) for own, stage in pairs)
        self._names, self._size = names, size
        self.width = size**3 * sum(settings.pool_layers[name].channels for name in names)

    def forward(self, batch: Batch, rois: Tensor) -> Tensor:
        """`[B * R, size ** 3, channels]`."""
        points, stages = grid_points(rois, self._size), batch["multi_scale_3d_features"]
        pooled = [layer(stages[name], points) for name, layer in zip(self._names, self, strict=True)]
        return torch.cat(pooled, dim=1).unflatten(0, (-1, self._size**3))


class VoxelSettings(RoIHead.Settings):
    cls_fc: Widths = Field(default=(256, 256), min_length=1)
    reg_fc: Widths = Field(default=(256, 256), min_length=1)
    roi_grid_pool: Pooling


class ScoreAndBox(nn.Module):
    def add_outputs(self, c_in: int, settings: VoxelSettings) -> "ScoreAndBox":
        self.cls_fc_layers = fully_connected(c_in, settings.cls_fc, settings.dp_ratio)
        self.cls_pred_layer = nn.Linear(settings.cls_fc[-1], 1)
        self.reg_fc_layers = fully_connected(c_in, settings.reg_fc, settings.dp_ratio)
        self.reg_pred_layer = nn.Linear(settings.reg_fc[-1], 7)
        initialise(self.cls_fc_layers, self.cls_pred_layer, last_std=0.01)
        initialise(self.reg_fc_layers, self.reg_pred_layer, last_std=0.001)
        return self

    def answer(self, x: Tensor) -> RoIPrediction:
        return RoIPrediction(self.cls_pred_layer(self.cls_fc_layers(x)), self.reg_pred_layer(self.reg_fc_layers(x)))


@register("ROI_HEAD")
class VoxelRCNNHead(RoIHead, ScoreAndBox):
    """Deng et al., 2021."""

    class Settings(VoxelSettings):
        pass

    def __init__(self, settings: VoxelSettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        self.roi_grid_pool_layers = GridPool(settings.roi_grid_pool, layout, settings.roi_grid_pool.grid_size)
        self.shared_fc_layer = fully_connected(self.roi_grid_pool_layers.width, settings.shared_fc, settings.dp_ratio)
        initialise(self.shared_fc_layer)
        self.add_outputs(settings.shared_fc[-1], settings)

    def pool(self, batch: Batch, rois: Tensor) -> Tensor:
        return self.roi_grid_pool_layers(batch, rois)

    def forward(self, batch: Batch, rois: Tensor) -> list[RoIPrediction]:
        return [self.answer(self.shared_fc_layer(self.pool(batch, rois).flatten(1)))]
