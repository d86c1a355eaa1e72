import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Layout, register
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.roi_heads.roi_head import RoIHead, RoIPrediction, Widths, initialise, output_stack


class Pooling(config.Settings):
    grid_size: PositiveInt = 7
    in_channel: PositiveInt | None = None  # these two are worked out if absent, and checked if present
    downsample_ratio: PositiveInt | None = None


@register("ROI_HEAD")
class SECONDHead(RoIHead):
    """SECOND-IoU's: it scores each RoI anew from the bird's-eye map, and moves no box."""

    class Settings(RoIHead.Settings):
        iou_fc: Widths = Field(default=(256, 256), min_length=1)
        roi_grid_pool: Pooling = Pooling()

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        pooling, self._size = settings.roi_grid_pool, settings.roi_grid_pool.grid_size
        if pooling.in_channel not in (None, layout.channels) or pooling.downsample_ratio not in (None, layout.stride):
            problem = f"MODEL.ROI_HEAD.ROI_GRID_POOL: the map has {layout.channels} channels and stride {layout.stride}"
            raise ConfigError(problem, fix="remove IN_CHANNEL and DOWNSAMPLE_RATIO")
        c_in = layout.channels * self._size**2
        self.shared_fc_layer = fully_connected(c_in, settings.shared_fc, settings.dp_ratio, as_conv=True)
        self.iou_layers = output_stack(settings.shared_fc[-1], settings.iou_fc, 1, settings.dp_ratio)
        initialise(self)

    def pool(self, batch: Batch, rois: Tensor) -> Tensor:
        """`[B * R, C, size, size]`. Checkpoints expect the square to be turned first, and then stretched."""
        maps, grid = batch["spatial_features_2d"].detach(), self.layout.grid
        u = torch.linspace(-1, 1, self._size, device=rois.device, dtype=rois.dtype)
        v, own = u[:, None], rois[..., None, None].unbind(2)
        places = []
        for axis, share in enumerate((u * own[6].cos() - v * own[6].sin(), u * own[6].sin() + v * own[6].cos())):
            cells = (
                (own[axis] + own[3 + axis] / 2 * share - grid.point_range[axis])
                / grid.voxel_size[axis]
                / self.layout.stride
            )
            places.append(2 * cells / max(1, maps.shape[3 - axis] - 1) - 1)
        sampled = nn.functional.grid_sample(
            maps.to(rois.dtype), torch.stack(places, -1).flatten(1, 2), align_corners=True
        )
        return sampled.unflatten(2, (-1, self._size)).transpose(1, 2).flatten(0, 1)

    def forward(self, batch: Batch, rois: Tensor) -> list[RoIPrediction]:
        return [
            RoIPrediction(self.iou_layers(self.shared_fc_layer(self.pool(batch, rois).flatten(1)[..., None])), None)
        ]
