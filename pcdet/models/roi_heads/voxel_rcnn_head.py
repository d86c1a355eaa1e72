"""Voxel R-CNN's second stage, which pools the sparse backbone's voxels."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import register
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.layers.grouping import VoxelPool, VoxelQuerySettings
from pcdet.models.layout import Layout
from pcdet.models.roi_heads.local_frame import grid_points
from pcdet.models.roi_heads.output_layers import ScoreAndBox, initialise
from pcdet.models.roi_heads.roi_head import RoIHead, RoIPrediction
from pcdet.models.roi_heads.settings import RefiningHeadSettings


class VoxelPoolingSettings(config.Settings):
    """How a RoI's grid points pool the voxels around them."""

    grid_size: PositiveInt = 6
    """The number of grid points along each axis of a RoI."""
    pool_layers: dict[str, VoxelQuerySettings] = Field(min_length=1)
    """How each stage of the backbone is pooled, by its name, such as `x_conv3`."""
    features_source: tuple[str, ...] | None = None
    """The stages that are pooled. By default they are all those in POOL_LAYERS."""
    pre_mlp: Literal[True] = True
    """The features' layer runs once on all voxels, before they are grouped."""

    @model_validator(mode="after")
    def _known_sources(self) -> "VoxelPoolingSettings":
        for name in self.features_source or ():
            if name not in self.pool_layers:
                raise ValueError(f"POOL_LAYERS lacks {name}")
        return self


class VoxelHeadSettings(RefiningHeadSettings):
    """The keys of a second stage that pools voxels."""

    roi_grid_pool: VoxelPoolingSettings
    """How a RoI pools voxels."""


class GridPool(nn.ModuleList):
    """Pools the voxel features around a grid of points in each RoI, with one layer for each stage of the backbone.

    Attributes:
        out_channels: The width of a RoI's features, over all its grid points.
    """

    def __init__(self, settings: VoxelPoolingSettings, layout: Layout, grid_size: int) -> None:
        super().__init__()
        self._stage_names = settings.features_source or tuple(settings.pool_layers)
        self._grid_size = grid_size
        self.out_channels = 0
        for name in self._stage_names:
            stage = layout.stage(name, "MODEL.ROI_HEAD.ROI_GRID_POOL")
            query = settings.pool_layers[name]
            self.append(VoxelPool(query, stage.channels, layout.grid, stage.stride))
            self.out_channels += grid_size**3 * query.channels

    def forward(self, batch: Batch, rois: Tensor) -> Tensor:
        """From `rois`, `[B, R, 7]`, to `[B * R, grid_size ** 3, channels]`."""
        centres = grid_points(rois, self._grid_size)
        stages = batch["multi_scale_3d_features"]
        pooled = [layer(stages[name], centres) for name, layer in zip(self._stage_names, self, strict=True)]
        return torch.cat(pooled, dim=1).unflatten(0, (-1, self._grid_size**3))


@register("ROI_HEAD")
class VoxelRCNNHead(RoIHead, ScoreAndBox):
    """Refines proposals from the sparse backbone's own voxels (Voxel R-CNN; Deng et al., 2021).

    Each RoI is cut into a grid. Every grid point pools the nearby voxels of several backbone stages, and an MLP turns
    the whole grid into a score and a box residual. There are no keypoints, so it is cheaper than PV-RCNN.

    It reads `multi_scale_3d_features`, and predicts for `[B, R, 7]` RoIs.
    """

    class Settings(VoxelHeadSettings):
        """The keys of VoxelRCNNHead."""

    needs = ("multi_scale_3d_features",)

    def __init__(self, settings: VoxelHeadSettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        pooling = settings.roi_grid_pool
        self.roi_grid_pool_layers = GridPool(pooling, layout, pooling.grid_size)
        pooled_channels = self.roi_grid_pool_layers.out_channels
        self.shared_fc_layer = fully_connected(pooled_channels, settings.shared_fc, settings.dp_ratio)
        initialise(self.shared_fc_layer)
        self.add_outputs(settings.shared_fc[-1], settings)

    def pool(self, batch: Batch, rois: Tensor) -> Tensor:
        """Gather the features at each RoI's grid points: `[B * R, grid_size ** 3, channels]`."""
        return self.roi_grid_pool_layers(batch, rois)

    def forward(self, batch: Batch, rois: Tensor) -> list[RoIPrediction]:
        shared = self.shared_fc_layer(self.pool(batch, rois).flatten(1))
        return [self.predict(shared)]
