"""BEVFusion's fuser."""

import torch
from pydantic import PositiveInt
from torch import nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layers.blocks import HEAD_NORM, dense_block
from pcdet.models.layout import Layout


@register("FUSER")
class ConvFuser(Component):
    """Joins the cameras' and the LiDAR's bird's-eye maps with one convolution (BEVFusion; Liu et al., 2023).

    It reads `spatial_features_img` and `spatial_features`, and replaces the latter.
    """

    class Settings(config.Settings):
        """The keys of ConvFuser."""

        in_channel: PositiveInt | None = None
        """The width of both maps together. It is worked out if the key is absent, and checked if it is present."""
        out_channel: PositiveInt = 256
        """The width of the output."""

    needs = ("spatial_features_img", "spatial_features")
    gives = ("spatial_features",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout.replace(channels=settings.out_channel))
        in_channels = sum(layout.of(key).channels for key in self.needs)
        if settings.in_channel not in (None, in_channels):
            problem = f"MODEL.FUSER.IN_CHANNEL is {settings.in_channel}, but the two maps have {in_channels} channels"
            raise ConfigError(problem, fix="remove the key")
        conv = nn.Conv2d(in_channels, settings.out_channel, 3, padding=1, bias=False)
        self.conv = nn.Sequential(*dense_block(conv, HEAD_NORM))

    def forward(self, batch: Batch) -> Batch:
        maps = torch.cat([batch["spatial_features_img"], batch["spatial_features"]], dim=1)
        batch["spatial_features"] = self.conv(maps)
        return batch
