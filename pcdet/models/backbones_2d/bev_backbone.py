import itertools
import math
import operator
from fractions import Fraction
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, Layout, register
from pcdet.models.layers.blocks import dense_block
from pcdet.models.layers.deduplicated_map import DeduplicatedMap, DeduplicatedSequential, concatenate


@register("BACKBONE_2D")
class BaseBEVBackbone(Component):
    """A chain of blocks, whose outputs are brought to one resolution and concatenated."""

    class Settings(config.Settings):
        layer_nums: tuple[NonNegativeInt, ...]
        layer_strides: tuple[PositiveInt, ...]
        num_filters: tuple[PositiveInt, ...]
        upsample_strides: tuple[PositiveFloat, ...] = ()  # below 1, a block's output is reduced instead
        num_upsample_filters: tuple[PositiveInt, ...] = ()
        use_conv_for_no_stride: bool = False

        @model_validator(mode="after")
        def _one_entry_per_block(self) -> "BaseBEVBackbone.Settings":
            if not 0 < len(self.layer_nums) == len(self.layer_strides) == len(self.num_filters):
                raise ValueError("LAYER_NUMS, LAYER_STRIDES and NUM_FILTERS need one entry for each block")
            if {len(self.upsample_strides), len(self.num_upsample_filters)} not in ({0}, {len(self.layer_nums)}):
                raise ValueError("UPSAMPLE_STRIDES and NUM_UPSAMPLE_FILTERS need one entry for each block")
            return self

    def __init__(self, settings: Settings, layout: Layout) -> None:
        strides = [layout.stride * s for s in itertools.accumulate(settings.layer_strides, operator.mul)]
        factors = [Fraction(round(s)) if s >= 1 else Fraction(1, round(1 / s)) for s in settings.upsample_strides]
        stride = _common_stride(strides, factors)
        channels = sum(settings.num_upsample_filters or settings.num_filters)
        multiple = math.lcm(layout.multiple, stride, *strides)
        super().__init__(layout.replace(channels=channels, stride=stride, multiple=multiple, scattered=False))
        self._scattered = layout.scattered

        inputs = (layout.channels, *settings.num_filters[:-1])
        self.blocks = nn.ModuleList(
            map(_block, inputs, settings.num_filters, settings.layer_strides, settings.layer_nums)
        )
        self.deblocks = nn.ModuleList(
            _resample(c_in, c_out, factor, settings.use_conv_for_no_stride)
            for c_in, c_out, factor in zip(settings.num_filters, settings.num_upsample_filters, factors, strict=False)
        )

    def forward(self, batch: Batch) -> Batch:
        x: DeduplicatedMap | Tensor = batch["spatial_features"]
        outputs = []
        if self._scattered and all(getattr(own, "takes_mosaics", False) for own in (*self.blocks, *self.deblocks)):
            x = DeduplicatedMap.of(batch["spatial_features"])
        for level, block in enumerate(self.blocks):
            x = block(x)
            outputs.append(self.deblocks[level](x) if self.deblocks else x)
        batch["spatial_features_2d"] = concatenate(outputs)
        return batch


@register("BACKBONE_2D")
class BaseBEVBackboneV1(Component):
    """PillarNet's neck: the coarse map goes through a block and joins the fine one, and both go through another."""

    class Settings(config.Settings):
        inert_keys = ("LAYER_STRIDES",)  # both blocks have stride 1, in OpenPCDet too

        layer_nums: tuple[NonNegativeInt, NonNegativeInt]
        num_filters: tuple[PositiveInt, PositiveInt]
        upsample_strides: tuple[Literal[1], Literal[2]] = (1, 2)
        num_upsample_filters: tuple[PositiveInt, PositiveInt]

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout.replace(channels=settings.num_filters[0]))
        inputs = sum(settings.num_upsample_filters), layout.channels
        self.blocks = nn.ModuleList(map(_block, inputs, settings.num_filters, (1, 1), settings.layer_nums))
        resampled = zip((layout.channels, settings.num_filters[1]), settings.num_upsample_filters, (1, 2), strict=True)
        self.deblocks = nn.ModuleList(
            _resample(c_in, c_out, Fraction(factor), False) for c_in, c_out, factor in resampled
        )

    def forward(self, batch: Batch) -> Batch:
        maps = batch["multi_scale_2d_features"]
        joined = self.deblocks[0](maps["x_conv4"]), self.deblocks[1](self.blocks[1](maps["x_conv5"]))
        batch["spatial_features_2d"] = self.blocks[0](torch.cat(joined, dim=1))
        return batch


def _common_stride(strides: list[int], factors: list[Fraction]) -> int:
    outputs = [stride / factor for stride, factor in zip(strides, factors or [Fraction(1)] * len(strides), strict=True)]
    if len(set(outputs)) > 1 or outputs[0].denominator > 1:
        target = outputs[0] if outputs[0].denominator == 1 else strides[0]
        fitting = ", ".join(f"{float(stride / target):g}" for stride in strides)
        raise ConfigError(
            f"MODEL.BACKBONE_2D: the blocks' outputs must share one whole stride, not {', '.join(map(str, outputs))}",
            fix=f"use UPSAMPLE_STRIDES: [{fitting}]",
        )
    return int(outputs[0])


def _block(c_in: int, c_out: int, stride: int, more_layers: int) -> nn.Sequential:
    # OpenPCDet pads in a layer of its own. The placeholder keeps the numbering and saves that copy.
    layers = [nn.Identity(), *dense_block(nn.Conv2d(c_in, c_out, 3, stride, padding=1, bias=False))]
    for _ in range(more_layers):
        layers += dense_block(nn.Conv2d(c_out, c_out, 3, padding=1, bias=False))
    return DeduplicatedSequential(*layers)


def _resample(c_in: int, c_out: int, factor: Fraction, conv_for_no_stride: bool) -> nn.Sequential:
    if factor > 1 or (factor == 1 and not conv_for_no_stride):
        return DeduplicatedSequential(
            *dense_block(nn.ConvTranspose2d(c_in, c_out, int(factor), int(factor), bias=False))
        )
    return DeduplicatedSequential(*dense_block(nn.Conv2d(c_in, c_out, int(1 / factor), int(1 / factor), bias=False)))
