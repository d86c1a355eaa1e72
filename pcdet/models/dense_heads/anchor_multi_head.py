"""The anchor head that gives each group of classes layers of its own."""

import math
import re
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import register
from pcdet.models.dense_heads.anchor_head import PRIOR_LOGIT, AnchorHead, AnchorPredictions, per_anchor
from pcdet.models.dense_heads.anchor_settings import AnchorHeadSettings
from pcdet.models.layers.blocks import HEAD_NORM, dense_block, kaiming_
from pcdet.models.layout import Layout

_NAME_AND_VALUES = r"^(\w+)\s*:\s*([1-9]\d?)$"  # reg:2


class ClassGroupSettings(config.Settings):
    """One group of classes, which gets a head of its own."""

    head_cls_name: tuple[str, ...] = Field(min_length=1)
    """The group's classes, in the order of `ANCHOR_GENERATOR_CONFIG`."""
    layer_nums: Literal[None] = None
    """A backbone for each group is not implemented."""


class SeparateRegressionSettings(config.Settings):
    """Gives the class scores and each part of the box code a stack of 3x3 convolutions."""

    num_middle_conv: NonNegativeInt = 1
    """The hidden layers of each stack."""
    num_middle_filter: PositiveInt = 64
    """The channels of the hidden layers."""
    reg_list: tuple[Annotated[str, StringConstraints(pattern=_NAME_AND_VALUES)], ...]
    """Each part of the code as a name and a number of values, such as `reg:2`. They add up to the whole code."""

    @property
    def values_by_branch(self) -> dict[str, int]:
        """The values that each stack predicts for an anchor, by its name in checkpoints."""
        values = {}
        for entry in self.reg_list:
            parsed = re.match(_NAME_AND_VALUES, entry)
            if parsed:
                values[f"conv_{parsed[1]}"] = int(parsed[2])
        return values


@register("DENSE_HEAD")
class AnchorHeadMulti(AnchorHead):
    """An anchor head for each group of classes (CBGS; Zhu et al., 2019).

    In one shared head, common classes drown the rare ones, and large and small objects compete for the same weights.
    Here classes of like shape form a group, whose anchors score those classes alone.

    It reads `spatial_features_2d`, `[B, C, y, x]`, and predicts `[B, y * x * anchors per cell, values]`.
    """

    class Settings(AnchorHeadSettings):
        """The keys of `AnchorHeadMulti`."""

        use_multihead: Literal[True] = True
        """For one head for all classes, use `AnchorHeadSingle`."""
        separate_multihead: Literal[True] = True
        """A group's anchors score its own classes alone. Scoring all classes is not implemented."""
        shared_conv_num_filter: PositiveInt | None = None
        """The channels of a 3x3 convolution that all groups share. By default there is none."""
        rpn_head_cfgs: tuple[ClassGroupSettings, ...]
        """The groups of classes."""
        separate_reg_config: SeparateRegressionSettings | None = None
        """Deeper branches for the scores and the box. Without it, each output is one 1x1 convolution."""

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout, half_turns_are_equal=settings.use_direction_classifier is not None)
        _check_groups(settings)
        _check_regression(settings, self.code_size)

        width = settings.shared_conv_num_filter or layout.channels
        # It is drawn even where it is not used: the later layers' initial weights for a seed depend on that.
        shared_block = dense_block(nn.Conv2d(layout.channels, width, 3, padding=1, bias=False))
        self.shared_conv = nn.Sequential()
        if settings.shared_conv_num_filter:
            self.shared_conv.extend(shared_block)

        self.rpn_heads = nn.ModuleList()
        for group in settings.rpn_head_cfgs:
            self.rpn_heads.append(_GroupHead(self, group.head_cls_name, width, settings.separate_reg_config))

    def forward(self, batch: Batch) -> AnchorPredictions:
        """Run each group's head, and put the groups' anchors side by side in each cell."""
        features = self.shared_conv(batch["spatial_features_2d"])
        by_group = [head(features) for head in self.rpn_heads]
        by_output = zip(*by_group, strict=True)
        return self.predictions(*(torch.cat(parts, dim=2) for parts in by_output))


class _GroupHead(nn.Module):
    """The layers of one group of classes."""

    head_label_indices: Tensor  # the group's classes, counted from 1
    conv_cls: nn.Module
    conv_box: nn.Module

    def __init__(
        self, owner: AnchorHead, names: tuple[str, ...], in_channels: int, separate: SeparateRegressionSettings | None
    ) -> None:
        super().__init__()
        class_names = owner.layout.class_names
        self.in_channels = in_channels
        self.anchors = owner.anchors.per_cell_of(names)
        self.classes = len(class_names)
        self.register_buffer("head_label_indices", torch.tensor([class_names.index(name) + 1 for name in names]))

        if separate:
            stacks = {name: self._stack(values, separate) for name, values in separate.values_by_branch.items()}
            self.conv_box = kaiming_(_Concatenated(stacks), "fan_out")
            self.conv_cls = self._stack(len(names), separate)
        else:
            self.conv_cls = self._pointwise(len(names))
            self.conv_box = self._pointwise(owner.code_size)
        self.conv_dir_cls: nn.Conv2d | None = None
        if owner.direction_bins:
            self.conv_dir_cls = self._pointwise(owner.direction_bins)
        *_, output_bias = self.conv_cls.parameters()
        nn.init.constant_(output_bias, PRIOR_LOGIT)

    def _pointwise(self, values_per_anchor: int) -> nn.Conv2d:
        return nn.Conv2d(self.in_channels, self.anchors * values_per_anchor, 1)

    def _stack(self, values_per_anchor: int, settings: SeparateRegressionSettings) -> nn.Sequential:
        """Hidden 3x3 blocks, and a 3x3 output layer."""
        hidden: list[nn.Module] = []
        channels = self.in_channels
        for _ in range(settings.num_middle_conv):
            conv = nn.Conv2d(channels, settings.num_middle_filter, 3, padding=1, bias=False)
            hidden += dense_block(conv, HEAD_NORM)
            channels = settings.num_middle_filter
        return nn.Sequential(*hidden, nn.Conv2d(channels, self.anchors * values_per_anchor, 3, padding=1))

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        """The logits, the codes and any directions, each `[B, cells, anchors, values]`."""
        group_logits = per_anchor(self.conv_cls(features), self.anchors)
        codes = per_anchor(self.conv_box(features), self.anchors)
        ruled_out = group_logits.new_full((*group_logits.shape[:3], self.classes), -math.inf)  # the other groups'
        logits = ruled_out.index_copy(3, self.head_label_indices - 1, group_logits)
        if self.conv_dir_cls is None:
            return logits, codes
        return logits, codes, per_anchor(self.conv_dir_cls(features), self.anchors)


class _Concatenated(nn.ModuleDict):
    """The channels are joined first and divided among the anchors after, so the branches' names mean nothing."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([branch(features) for branch in self.values()], dim=1)


def _check_groups(settings: AnchorHeadMulti.Settings) -> None:
    """The groups' outputs are joined in their order, so that has to be the anchors' order."""
    with_anchors = list(dict.fromkeys(entry.class_name for entry in settings.anchor_generator_config))
    grouped = [name for group in settings.rpn_head_cfgs for name in group.head_cls_name]
    if grouped != with_anchors:
        problem = "MODEL.DENSE_HEAD.RPN_HEAD_CFGS does not divide the anchors' classes among the heads"
        raise ConfigError(problem, fix=f"list each once, in this order: {', '.join(with_anchors)}")


def _check_regression(settings: AnchorHeadMulti.Settings, code_size: int) -> None:
    if settings.separate_reg_config is None:
        return
    values = sum(settings.separate_reg_config.values_by_branch.values())
    if values != code_size:
        problem = f"MODEL.DENSE_HEAD.SEPARATE_REG_CONFIG.REG_LIST has {values} values"
        raise ConfigError(problem, fix=f"make them add up to the {code_size} of a box's code")
