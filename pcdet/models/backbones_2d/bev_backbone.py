"""2D backbones, which turn the bird's-eye map into the features that a dense head reads."""

import itertools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Component, keeps_forward_of, register
from pcdet.models.layers.blocks import ProjectingResidual, dense_block, dense_unit
from pcdet.models.layers.deduplicated_map import DeduplicatedMap, DeduplicatedSequential, concatenate
from pcdet.models.layout import Layout


@register("BACKBONE_2D")
class BaseBEVBackbone(Component):
    """A chain of blocks, whose outputs are brought to one resolution and concatenated (SECOND; Yan, Mao and Li, 2018).

    Each block starts with a strided convolution, so later blocks see more of the scene. It reads `spatial_features`,
    `[B, C, y, x]`, and gives `spatial_features_2d`, `[B, sum of the outputs' widths, y', x']`.

    If the layout promises that the map is `scattered`, a CPU computes each distinct cell only once.
    """

    class Settings(config.Settings):
        """The keys of BaseBEVBackbone. Each list has one entry for each block."""

        layer_nums: tuple[NonNegativeInt, ...]
        """The number of 3 x 3 convolutions in each block after its first."""
        layer_strides: tuple[PositiveInt, ...]
        """The stride of each block's first convolution."""
        num_filters: tuple[PositiveInt, ...]
        """The width of each block."""
        upsample_strides: tuple[PositiveFloat, ...] = ()
        """The factor by which each block's output is enlarged, or reduced if it is below 1. Without the key, the
        outputs are concatenated as they are."""
        num_upsample_filters: tuple[PositiveInt, ...] = ()
        """The width of each block's output once it is resampled."""
        use_conv_for_no_stride: bool = False
        """Whether a factor of 1 takes an ordinary convolution instead of a transposed one. Their weights have different
        shapes in a checkpoint."""

        @model_validator(mode="after")
        def _one_entry_per_block(self) -> "BaseBEVBackbone.Settings":
            blocks = len(self.layer_nums)
            if not 0 < blocks == len(self.layer_strides) == len(self.num_filters):
                raise ValueError("LAYER_NUMS, LAYER_STRIDES and NUM_FILTERS need one entry for each block")
            resampled = len(self.upsample_strides)
            if resampled not in (0, blocks) or resampled != len(self.num_upsample_filters):
                raise ValueError("UPSAMPLE_STRIDES and NUM_UPSAMPLE_FILTERS need one entry for each block")
            return self

    needs = ("spatial_features",)
    gives = ("spatial_features_2d",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        strides = [layout.stride * stride for stride in itertools.accumulate(settings.layer_strides, operator.mul)]
        factors = [_as_factor(stride) for stride in settings.upsample_strides]
        out_stride = _common_stride(strides, factors)
        output = layout.replace(
            channels=sum(settings.num_upsample_filters or settings.num_filters),
            stride=out_stride,
            multiple=math.lcm(layout.multiple, out_stride, *strides),
            scattered=False,
        )
        super().__init__(output)
        # Another forward could change the map before this one sees it.
        self._scattered = layout.scattered and keeps_forward_of(self, BaseBEVBackbone)

        self.blocks = nn.ModuleList()
        in_channels = layout.channels
        for level, width in enumerate(settings.num_filters):
            self.blocks.append(
                self.block(in_channels, width, settings.layer_strides[level], settings.layer_nums[level])
            )
            in_channels = width
        self.deblocks = nn.ModuleList()
        for level, factor in enumerate(factors):
            width = settings.num_filters[level]
            out_channels = settings.num_upsample_filters[level]
            self.deblocks.append(_resampling(width, out_channels, factor, settings.use_conv_for_no_stride))

    def block(self, in_channels: int, width: int, stride: int, more_layers: int) -> nn.Module:
        """Build one block."""
        return _block(in_channels, width, stride, more_layers)

    def forward(self, batch: Batch) -> Batch:
        x: DeduplicatedMap | Tensor = batch["spatial_features"]
        if self._can_skip_empty_cells():
            x = DeduplicatedMap.of(batch["spatial_features"])
        outputs = []
        for level, block in enumerate(self.blocks):
            x = block(x)
            if self.deblocks:
                outputs.append(self.deblocks[level](x))
            else:
                outputs.append(x)
        batch["spatial_features_2d"] = concatenate(outputs)
        return batch

    def _can_skip_empty_cells(self) -> bool:
        """This is asked on each call, since a block may be replaced, changed or hooked after it is built."""
        if not self._scattered:
            return False
        blocks = (*self.blocks, *self.deblocks)
        return all(isinstance(block, DeduplicatedSequential) and block.takes_deduplicated_maps for block in blocks)


@register("BACKBONE_2D")
class BaseBEVResBackbone(BaseBEVBackbone):
    """BaseBEVBackbone with a residual unit in the place of each convolution, as in DSVT (Wang et al., 2023)."""

    def block(self, in_channels: int, width: int, stride: int, more_layers: int) -> nn.Module:
        first = ProjectingResidual(in_channels, width, stride)
        return nn.Sequential(first, *(dense_unit(width, residual=True, bias=False) for _ in range(more_layers)))


@register("BACKBONE_2D")
class BaseBEVBackboneV1(Component):
    """Joins the two maps of a pillar backbone (the neck of PillarNet; Shi, Li and Ma, 2022).

    The coarse map goes through a block, is enlarged and joins the fine one, and both go through another block. It reads
    `x_conv4`, `[B, C, y, x]`, and `x_conv5`, `[B, C, y / 2, x / 2]`, of `multi_scale_2d_features`, and gives
    `spatial_features_2d`, `[B, NUM_FILTERS[0], y, x]`.
    """

    class Settings(config.Settings):
        """The keys of BaseBEVBackboneV1. Each list has an entry for the fine map, and one for the coarse map."""

        inert_keys = ("LAYER_STRIDES",)  # both blocks have stride 1, in OpenPCDet too

        layer_nums: tuple[NonNegativeInt, NonNegativeInt]
        """The number of 3 x 3 convolutions in each block after its first."""
        num_filters: tuple[PositiveInt, PositiveInt]
        """The width of each block. The first is that of the output."""
        upsample_strides: tuple[Literal[1], Literal[2]] = (1, 2)
        """The factor by which each map is enlarged before they are joined."""
        num_upsample_filters: tuple[PositiveInt, PositiveInt]
        """The width of each map when they are joined."""

    needs = ("multi_scale_2d_features",)
    gives = ("spatial_features_2d",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        joined_width, coarse_width = settings.num_filters
        joined_layers, coarse_layers = settings.layer_nums
        fine_share, coarse_share = settings.num_upsample_filters
        super().__init__(layout.replace(channels=joined_width))
        self.blocks = nn.ModuleList(
            [
                _block(fine_share + coarse_share, joined_width, stride=1, more_layers=joined_layers),
                _block(layout.channels, coarse_width, stride=1, more_layers=coarse_layers),
            ]
        )
        self.deblocks = nn.ModuleList(
            [
                _resampling(layout.channels, fine_share, Fraction(1), conv_for_no_stride=False),
                _resampling(coarse_width, coarse_share, Fraction(2), conv_for_no_stride=False),
            ]
        )

    def forward(self, batch: Batch) -> Batch:
        maps = batch["multi_scale_2d_features"]
        fine = self.deblocks[0](maps["x_conv4"])
        coarse = self.deblocks[1](self.blocks[1](maps["x_conv5"]))
        batch["spatial_features_2d"] = self.blocks[0](torch.cat([fine, coarse], dim=1))
        return batch


def _as_factor(upsample_stride: float) -> Fraction:
    """The nearest whole number, or the nearest one over a whole number."""
    if upsample_stride >= 1:
        return Fraction(round(upsample_stride))
    return Fraction(1, round(1 / upsample_stride))


def _common_stride(strides: Sequence[int], factors: Sequence[Fraction]) -> int:
    """The stride that all the blocks' outputs have once they are resampled."""
    factors = factors or [Fraction(1)] * len(strides)
    outputs = [stride / factor for stride, factor in zip(strides, factors, strict=True)]
    is_whole = outputs[0].denominator == 1
    if is_whole and len(set(outputs)) == 1:
        return int(outputs[0])
    target = strides[0]
    if is_whole:
        target = int(outputs[0])
    fitting = ", ".join(f"{stride / target:g}" for stride in strides)
    raise ConfigError(
        f"MODEL.BACKBONE_2D: the blocks' outputs must share one whole stride, not {', '.join(map(str, outputs))}",
        fix=f"use UPSAMPLE_STRIDES: [{fitting}]",
    )


def _block(in_channels: int, out_channels: int, stride: int, more_layers: int) -> nn.Sequential:
    """A strided 3 x 3 convolution and `more_layers` plain ones, each with BatchNorm and ReLU."""
    # OpenPCDet pads in a layer of its own. The placeholder keeps the numbering and saves that copy.
    layers: list[nn.Module] = [nn.Identity()]
    layers += dense_block(nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False))
    for _ in range(more_layers):
        layers += dense_block(nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False))
    return DeduplicatedSequential(*layers)


def _resampling(in_channels: int, out_channels: int, factor: Fraction, conv_for_no_stride: bool) -> nn.Sequential:
    """Enlarges a map by `factor`, with a kernel as wide as its stride, so that no windows overlap."""
    conv: nn.Conv2d | nn.ConvTranspose2d
    if factor > 1 or (factor == 1 and not conv_for_no_stride):
        stride = int(factor)
        conv = nn.ConvTranspose2d(in_channels, out_channels, stride, stride, bias=False)
    else:
        stride = int(1 / factor)
        conv = nn.Conv2d(in_channels, out_channels, stride, stride, bias=False)
    return DeduplicatedSequential(*dense_block(conv))
