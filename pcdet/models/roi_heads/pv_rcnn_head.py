import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Layout, register
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.layers.grouping import BallQuerySettings, SetAbstraction
from pcdet.models.roi_heads.local_frame import grid_points
from pcdet.models.roi_heads.roi_head import RoIHead, RoIPrediction, Widths, initialise, output_stack


class Pooling(BallQuerySettings):
    grid_size: PositiveInt = 6


@register("ROI_HEAD")
class PVRCNNHead(RoIHead):
    """Shi et al., 2020: it pools keypoints, each weighted by its chance of lying on an object."""

    class Settings(RoIHead.Settings):
        cls_fc: Widths = Field(default=(256, 256), min_length=1)
        reg_fc: Widths = Field(default=(256, 256), min_length=1)
        roi_grid_pool: Pooling

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        pooling, width, self._size = settings.roi_grid_pool, settings.shared_fc[-1], settings.roi_grid_pool.grid_size
        self.roi_grid_pool_layer = SetAbstraction(pooling, layout.needed_keypoints("PVRCNNHead")[1])
        c_in = pooling.channels * self._size**3
        self.shared_fc_layer = fully_connected(c_in, settings.shared_fc, settings.dp_ratio, as_conv=True)
        self.cls_layers = output_stack(width, settings.cls_fc, 1, settings.dp_ratio)
        self.reg_layers = output_stack(width, settings.reg_fc, 7, settings.dp_ratio)
        initialise(self.shared_fc_layer, self.cls_layers, self.reg_layers, last_std=0.001)

    def pool(self, batch: Batch, rois: Tensor) -> Tensor:
        """`[B * R, size ** 3, channels]`."""
        if "point_logits" not in batch:
            raise ConfigError("PVRCNNHead needs a MODEL.POINT_HEAD", fix="add one named PointHeadSimple")
        keypoints, features = batch["keypoints"], batch["point_features"] * batch["point_logits"].sigmoid()[:, None]
        starts = torch.arange(len(keypoints) + 1, device=rois.device) * keypoints.shape[1]
        pooled = self.roi_grid_pool_layer(keypoints.flatten(0, 1), features, starts, grid_points(rois, self._size))
        return pooled.unflatten(0, (-1, self._size**3))

    def forward(self, batch: Batch, rois: Tensor) -> list[RoIPrediction]:
        shared = self.shared_fc_layer(self.pool(batch, rois).mT.flatten(1)[..., None])
        return [RoIPrediction(self.cls_layers(shared), self.reg_layers(shared))]
