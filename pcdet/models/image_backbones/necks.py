"""Feature pyramids, which hand what an image backbone's coarse maps know down to its fine ones."""

from collections import OrderedDict
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import nn
from torch.nn import functional

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layout import Layout, Stage


class NeckSettings(config.Settings):
    """The keys that both necks have."""

    in_channels: tuple[PositiveInt, ...] | None = None
    """The widths of the backbone's maps. They are worked out if the key is absent, and checked if it is present."""
    out_channels: PositiveInt = 256
    """The width of the output."""


@register("NECK")
class GeneralizedLSSFPN(Component):
    """Merges the backbone's maps into one, at the resolution of the finest (BEVFusion; Liu et al., 2023).

    From the coarsest on, the result so far is enlarged, concatenated with the next map, and convolved. It reads
    `image_features`, and gives `image_fpn` with that one map.
    """

    class Settings(NeckSettings):
        """The keys of GeneralizedLSSFPN."""

        inert_keys = ("NUM_OUTS",)  # the view transform reads only the finest

        start_level: Literal[0] = 0
        """All of the backbone's maps are used. Choose them with its `OUT_INDICES`."""
        end_level: Literal[-1] = -1
        """Likewise."""

    needs = ("image_features",)
    gives = ("image_fpn",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        widths = _checked_widths(settings, layout, least=2)
        width = settings.out_channels
        super().__init__(layout.replace(image_levels=(Stage(width, layout.image_levels[0].stride),)))
        coarser_widths = [width] * (len(widths) - 2) + widths[-1:]
        joined_widths = map(sum, zip(widths[:-1], coarser_widths, strict=True))
        self.lateral_convs = nn.ModuleList(_normalised_conv(joined, width, 1) for joined in joined_widths)
        self.fpn_convs = nn.ModuleList(_normalised_conv(width, width, 3) for _ in coarser_widths)

    def forward(self, batch: Batch) -> Batch:
        *finer, x = batch["image_features"]
        for level in reversed(range(len(finer))):
            x = functional.interpolate(x, finer[level].shape[2:], mode="bilinear")
            x = self.lateral_convs[level](torch.cat([finer[level], x], dim=1))
            x = self.fpn_convs[level](x)
        batch["image_fpn"] = [x]
        return batch


@register("NECK")
class FPN(Component):
    """Brings each of the backbone's maps to one width, and adds the coarser ones to it (Lin et al., 2017).

    It reads `image_features`, and gives `image_fpn`, with a map for each of the finest NUM_OUTS levels.
    """

    class Settings(NeckSettings):
        """The keys of FPN."""

        num_outs: PositiveInt = 3
        """How many levels it gives."""

    needs = ("image_features",)
    gives = ("image_fpn",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        widths = _checked_widths(settings, layout, least=settings.num_outs)
        width = settings.out_channels
        levels = tuple(Stage(width, level.stride) for level in layout.image_levels[: settings.num_outs])
        super().__init__(layout.replace(image_levels=levels))
        self.lateral_convs = nn.ModuleList(_plain_conv(channels, width, 1) for channels in widths)
        self.fpn_convs = nn.ModuleList(_plain_conv(width, width, 3) for _ in levels)

    def forward(self, batch: Batch) -> Batch:
        sums = [conv(x) for conv, x in zip(self.lateral_convs, batch["image_features"], strict=True)]
        for level in reversed(range(len(sums) - 1)):
            sums[level] = sums[level] + functional.interpolate(sums[level + 1], sums[level].shape[2:])
        batch["image_fpn"] = [conv(sums[level]) for level, conv in enumerate(self.fpn_convs)]
        return batch


def _checked_widths(settings: NeckSettings, layout: Layout, least: int) -> list[int]:
    widths = [level.channels for level in layout.image_levels]
    if len(widths) < least:
        problem = f"MODEL.NECK needs {least} maps of the images, and gets {len(widths)}"
        raise ConfigError(problem, fix="add a MODEL.IMAGE_BACKBONE with that many OUT_INDICES")
    if settings.in_channels not in (None, tuple(widths)):
        problem = f"MODEL.NECK.IN_CHANNELS differs from the widths of the image backbone, which are {widths}"
        raise ConfigError(problem, fix="remove the key")
    return widths


def _plain_conv(in_channels: int, out_channels: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(OrderedDict(conv=nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2)))


def _normalised_conv(in_channels: int, out_channels: int, kernel: int) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(out_channels), relu=nn.ReLU()))
