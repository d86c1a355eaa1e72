import math
import re
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import Layout, register
from pcdet.models.dense_heads.anchor_head import PRIOR_LOGIT, AnchorHead, AnchorPredictions, per_anchor
from pcdet.models.layers.blocks import HEAD_NORM, dense_block, kaiming_

_BRANCH = r"^(\w+)\s*:\s*([1-9]\d?)$"  # reg:2


class Group(config.Settings):
    head_cls_name: tuple[str, ...] = Field(min_length=1)
    layer_nums: Literal[None] = None


class Branches(config.Settings):
    num_middle_conv: NonNegativeInt = 1
    num_middle_filter: PositiveInt = 64
    reg_list: tuple[Annotated[str, StringConstraints(pattern=_BRANCH)], ...]

    @property
    def widths(self) -> dict[str, int]:
        matches = filter(None, (re.match(_BRANCH, entry) for entry in self.reg_list))
        return {f"conv_{match[1]}": int(match[2]) for match in matches}


@register("DENSE_HEAD")
class AnchorHeadMulti(AnchorHead):
    """CBGS's (Zhu et al., 2019): each group of classes has a head, whose anchors score those classes alone."""

    class Settings(AnchorHead.Settings):
        use_multihead: Literal[True] = True
        separate_multihead: Literal[True] = True
        shared_conv_num_filter: PositiveInt | None = None
        rpn_head_cfgs: tuple[Group, ...]
        separate_reg_config: Branches | None = None  # without it, each output is one 1x1 convolution

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout, half_turns_are_equal=settings.use_direction_classifier is not None)
        _check(settings, self.code_size)
        width = settings.shared_conv_num_filter or layout.channels
        shared = dense_block(nn.Conv2d(layout.channels, width, 3, padding=1, bias=False))
        self.shared_conv = nn.Sequential(*shared if settings.shared_conv_num_filter else ())
        self.rpn_heads = nn.ModuleList(
            _GroupHead(self, group.head_cls_name, width, settings.separate_reg_config)
            for group in settings.rpn_head_cfgs
        )

    def forward(self, batch: Batch) -> AnchorPredictions:
        x = self.shared_conv(batch["spatial_features_2d"])
        logits, codes, directions = zip(*(head(x) for head in self.rpn_heads), strict=True)
        return self.predictions(
            torch.cat(logits, 2), torch.cat(codes, 2), None if directions[0] is None else torch.cat(directions, 2)
        )


class _GroupHead(nn.Module):
    head_label_indices: Tensor

    def __init__(self, owner: AnchorHead, names: tuple[str, ...], c_in: int, branches: Branches | None) -> None:
        super().__init__()
        self.anchors, self.classes = owner.anchors.per_cell_of(names), len(owner.layout.class_names)
        self.register_buffer("head_label_indices", torch.tensor([owner.layout.class_names.index(n) + 1 for n in names]))

        def pointwise(values: int) -> nn.Conv2d:
            return nn.Conv2d(c_in, self.anchors * values, 1)

        def deep(values: int, own: Branches) -> nn.Sequential:
            *inputs, last = c_in, *[own.num_middle_filter] * own.num_middle_conv
            convs = (nn.Conv2d(width, own.num_middle_filter, 3, padding=1, bias=False) for width in inputs)
            hidden = [layer for conv in convs for layer in dense_block(conv, HEAD_NORM)]
            return nn.Sequential(*hidden, nn.Conv2d(last, self.anchors * values, 3, padding=1))

        self.conv_cls: nn.Module
        self.conv_box: nn.Module
        if branches:
            self.conv_box = kaiming_(
                _Joined({name: deep(n, branches) for name, n in branches.widths.items()}), "fan_out"
            )
            self.conv_cls = deep(len(names), branches)
        else:
            self.conv_cls, self.conv_box = pointwise(len(names)), pointwise(owner.code_size)
        self.conv_dir_cls = pointwise(owner.direction_bins) if owner.direction_bins else None
        *_, last_bias = self.conv_cls.parameters()
        nn.init.constant_(last_bias, PRIOR_LOGIT)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each `[B, cells, anchors, values]`. The other groups' classes get a logit of minus infinity."""
        own, codes = per_anchor(self.conv_cls(x), self.anchors), per_anchor(self.conv_box(x), self.anchors)
        logits = own.new_full((*own.shape[:3], self.classes), -math.inf).index_copy(3, self.head_label_indices - 1, own)
        return logits, codes, per_anchor(self.conv_dir_cls(x), self.anchors) if self.conv_dir_cls else None


class _Joined(nn.ModuleDict):
    """The channels are joined first and divided among the anchors after, so the branches' names mean nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.values()], dim=1)


def _check(settings: AnchorHeadMulti.Settings, code_size: int) -> None:
    anchored = list(dict.fromkeys(entry.class_name for entry in settings.anchor_generator_config))
    if [name for group in settings.rpn_head_cfgs for name in group.head_cls_name] != anchored:
        problem = "MODEL.DENSE_HEAD.RPN_HEAD_CFGS does not divide the anchors' classes among the heads"
        raise ConfigError(problem, fix=f"list each once, in this order: {', '.join(anchored)}")
    if (branches := settings.separate_reg_config) and sum(branches.widths.values()) != code_size:
        problem = f"MODEL.DENSE_HEAD.SEPARATE_REG_CONFIG.REG_LIST has {sum(branches.widths.values())} values"
        raise ConfigError(problem, fix=f"make them add up to the {code_size} of a box's code")
