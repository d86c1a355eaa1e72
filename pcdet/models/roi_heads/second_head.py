"""SECOND-IoU's second stage, which pools the bird's-eye map."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.config.settings import Widths
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import register
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.layout import Layout
from pcdet.models.roi_heads.output_layers import initialise, output_stack
from pcdet.models.roi_heads.roi_head import RoIHead, RoIPrediction
from pcdet.models.roi_heads.settings import RoIHeadSettings


class MapPoolingSettings(config.Settings):
    """How a RoI samples the bird's-eye map."""

    grid_size: PositiveInt = 7
    """The number of samples along a RoI's length, and along its width."""
    in_channel: PositiveInt | None = None
    """The channels of the map. They are worked out if the key is absent, and checked if it is present."""
    downsample_ratio: PositiveInt | None = None
    """The stride of the map. It is worked out if the key is absent, and checked if it is present."""


@register("ROI_HEAD")
class SECONDHead(RoIHead):
    """Scores each proposal anew by how well it fits, and moves no box (SECOND-IoU, as in ST3D; Yang et al., 2021).

    A square grid of samples is read from the bird's-eye map under each RoI, and an MLP turns it into a score. No
    gradient goes back into the map. It reads `spatial_features_2d`, `[B, C, y, x]`, and predicts for `[B, R, 7]` RoIs.
    """

    class Settings(RoIHeadSettings):
        """The keys of SECONDHead."""

        iou_fc: Widths = Field(default=(256, 256), min_length=1)
        """The widths of the hidden layers that lead to the score."""
        roi_grid_pool: MapPoolingSettings = MapPoolingSettings()
        """How a RoI samples the map."""

    needs = ("spatial_features_2d",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)
        pooling = settings.roi_grid_pool
        if pooling.in_channel not in (None, layout.channels) or pooling.downsample_ratio not in (None, layout.stride):
            problem = f"MODEL.ROI_HEAD.ROI_GRID_POOL: the map has {layout.channels} channels and stride {layout.stride}"
            raise ConfigError(problem, fix="remove IN_CHANNEL and DOWNSAMPLE_RATIO")
        self._grid_size = pooling.grid_size
        pooled_channels = layout.channels * pooling.grid_size**2
        self.shared_fc_layer = fully_connected(pooled_channels, settings.shared_fc, settings.dp_ratio, as_conv=True)
        self.iou_layers = output_stack(settings.shared_fc[-1], settings.iou_fc, 1, settings.dp_ratio)
        initialise(self)

    def pool(self, batch: Batch, rois: Tensor) -> Tensor:
        """Sample the map under each RoI, bilinearly: `[B * R, C, grid_size, grid_size]`."""
        maps = batch["spatial_features_2d"].detach()
        _, _, height, width = maps.shape
        x, y = self._sample_positions(rois)
        places = torch.stack([self._normalised(x, axis=0, cells=width), self._normalised(y, axis=1, cells=height)], -1)
        sampled = nn.functional.grid_sample(maps.to(rois.dtype), places.flatten(1, 2), align_corners=True)
        by_roi = sampled.unflatten(2, (-1, self._grid_size))  # [B, C, R, grid_size, grid_size]
        return by_roi.transpose(1, 2).flatten(0, 1)

    def _sample_positions(self, rois: Tensor) -> tuple[Tensor, Tensor]:
        """The samples' x and y in metres, each `[B, R, grid_size, grid_size]`.

        Checkpoints expect the square to be turned first, and then stretched along the map's axes.
        """
        centre_x, centre_y, _, length, width, _, heading = rois[..., None, None].unbind(2)
        u = torch.linspace(-1, 1, self._grid_size, device=rois.device, dtype=rois.dtype)
        v = u[:, None]
        turned_u = u * heading.cos() - v * heading.sin()
        turned_v = u * heading.sin() + v * heading.cos()
        return centre_x + length / 2 * turned_u, centre_y + width / 2 * turned_v

    def _normalised(self, metres: Tensor, axis: int, cells: int) -> Tensor:
        """Positions as `grid_sample` takes them: -1 at the map's first cell, and 1 at its last."""
        grid = self.layout.grid
        place = (metres - grid.point_range[axis]) / grid.voxel_size[axis] / self.layout.stride
        return 2 * place / max(1, cells - 1) - 1

    def forward(self, batch: Batch, rois: Tensor) -> list[RoIPrediction]:
        pooled = self.pool(batch, rois).flatten(1)
        logits = self.iou_layers(self.shared_fc_layer(pooled[..., None]))
        return [RoIPrediction(logits, codes=None)]
