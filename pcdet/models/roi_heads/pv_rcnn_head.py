"""PV-RCNN's second stage, which pools keypoints."""

from typing import Annotated

from pydantic import PositiveInt
from torch import Tensor

from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import register
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.layers.grouping import BallQuerySettings
from pcdet.models.layers.vector_pool import VectorPoolSettings, chosen_by_name, pooling_layer
from pcdet.models.layout import Layout
from pcdet.models.point_rows import PointRows
from pcdet.models.roi_heads.local_frame import grid_points
from pcdet.models.roi_heads.output_layers import initialise, output_stack
from pcdet.models.roi_heads.roi_head import RoIHead, RoIPrediction
from pcdet.models.roi_heads.settings import RefiningHeadSettings


class _RoIGridSettings(config.Settings):
    grid_size: PositiveInt = 6
    """The number of grid points along each axis of a RoI."""


class KeypointPoolingSettings(BallQuerySettings, _RoIGridSettings):
    """How a RoI's grid points pool the keypoints around them, by set abstraction."""


class KeypointVectorPoolSettings(VectorPoolSettings, _RoIGridSettings):
    """How a RoI's grid points pool the keypoints around them, by vector pooling."""


@register("ROI_HEAD")
class PVRCNNHead(RoIHead):
    """Refines proposals from the features of keypoints (PV-RCNN; Shi et al., 2020).

    Each RoI is cut into a grid. Every grid point pools the keypoints near it, also those outside the RoI, each weighted
    by its chance of lying on an object. An MLP turns the whole grid into a score and a box residual.

    It reads the keypoints with their `point_features` and `point_logits`. The RoIs are `[B, R, 7]`.
    """

    class Settings(RefiningHeadSettings):
        """The keys of PVRCNNHead."""

        roi_grid_pool: Annotated[
            KeypointPoolingSettings | KeypointVectorPoolSettings,
            chosen_by_name(KeypointPoolingSettings, KeypointVectorPoolSettings),
        ]
        """How a RoI pools keypoints."""

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        self.needs = (layout.point_key, "point_features", "point_logits")
        pooling = settings.roi_grid_pool
        self._grid_size = pooling.grid_size
        _, keypoint_channels = layout.needed_keypoints("PVRCNNHead")
        self.roi_grid_pool_layer = pooling_layer(pooling, keypoint_channels)
        pooled_channels = pooling.channels * pooling.grid_size**3
        self.shared_fc_layer = fully_connected(pooled_channels, settings.shared_fc, settings.dp_ratio, as_conv=True)
        self.cls_layers = output_stack(settings.shared_fc[-1], settings.cls_fc, 1, settings.dp_ratio)
        self.reg_layers = output_stack(settings.shared_fc[-1], settings.reg_fc, 7, settings.dp_ratio)
        initialise(self.shared_fc_layer, self.cls_layers, self.reg_layers, last_std=0.001)

    def pool(self, batch: Batch, rois: Tensor) -> Tensor:
        """Gather the features at each RoI's grid points: `[B * R, grid_size ** 3, channels]`."""
        keypoints = PointRows.of_batch(batch, self.layout)
        features = batch["point_features"] * batch["point_logits"].sigmoid()[:, None]
        pooled = self.roi_grid_pool_layer(keypoints.xyz, features, keypoints.starts, grid_points(rois, self._grid_size))
        return pooled.unflatten(0, (-1, self._grid_size**3))

    def forward(self, batch: Batch, rois: Tensor) -> list[RoIPrediction]:
        pooled = self.pool(batch, rois).mT.flatten(1)  # checkpoints have the channel vary slowest
        shared = self.shared_fc_layer(pooled[..., None])
        return [RoIPrediction(self.cls_layers(shared), self.reg_layers(shared))]
