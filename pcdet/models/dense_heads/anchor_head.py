import math
from typing import Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.box_coder import CODE_SIZE, decode_boxes, direction_bin, encode_boxes, turn_into_bin
from pcdet.models.component import DenseHead, Layout, register
from pcdet.models.dense_heads.anchors import IGNORED, Anchors, AnchorSettings, Matches
from pcdet.models.losses import sigmoid_focal_loss, smooth_l1_loss
from pcdet.models.post_processing import Candidates

_PRIOR = 0.01  # every anchor's score before training


class TargetAssigner(config.Settings):
    inert_keys = ("SAMPLE_SIZE",)  # read only when anchors are sampled

    name: Literal["AxisAlignedTargetAssigner"] = "AxisAlignedTargetAssigner"
    pos_fraction: Literal[-1] = -1
    norm_by_num_examples: Literal[False] = False
    match_height: Literal[False] = False
    box_coder: Literal["ResidualCoder"] = "ResidualCoder"
    box_coder_config: Literal[None] = None


class LossWeights(config.LowerCaseSettings):
    cls_weight: NonNegativeFloat = 1.0
    loc_weight: NonNegativeFloat = 2.0
    dir_weight: NonNegativeFloat = 0.2
    code_weights: tuple[float, ...] = Field(default=(1.0,) * CODE_SIZE, min_length=CODE_SIZE, max_length=CODE_SIZE)


class Loss(config.Settings):
    reg_loss_type: Literal["WeightedSmoothL1Loss"] = "WeightedSmoothL1Loss"
    loss_weights: LossWeights = LossWeights()


class AnchorPredictions(NamedTuple):
    logits: Tensor  # [B, anchors, classes]
    codes: Tensor  # [B, anchors, 7]
    directions: Tensor | None  # [B, anchors, bins] logits


@register("DENSE_HEAD")
class AnchorHeadSingle(DenseHead):
    """Class scores, a box and a direction for every anchor, each from one 1x1 convolution."""

    class Settings(config.Settings):
        class_agnostic: Literal[False] = False
        use_multihead: Literal[False] = False
        use_direction_classifier: bool | None = None  # as in OpenPCDet, even `false` builds the branch
        dir_offset: float = 0.78539
        dir_limit_offset: float = 0.0
        num_dir_bins: PositiveInt = 2
        anchor_generator_config: tuple[AnchorSettings, ...]
        target_assigner_config: TargetAssigner = TargetAssigner()
        loss_config: Loss = Loss()

    code_weights: Tensor

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout)
        self.settings = settings
        self.anchors = Anchors(settings.anchor_generator_config, layout)
        code_weights = torch.tensor(settings.loss_config.loss_weights.code_weights)
        self.register_buffer("code_weights", code_weights, persistent=False)

        def branch(values_per_anchor: int) -> nn.Conv2d:
            return nn.Conv2d(layout.channels, self.anchors.per_cell * values_per_anchor, 1)

        self.conv_cls = branch(len(layout.class_names))
        self.conv_box = branch(CODE_SIZE)
        self.conv_dir_cls = None if settings.use_direction_classifier is None else branch(settings.num_dir_bins)
        nn.init.constant_(self.conv_cls.get_parameter("bias"), math.log(_PRIOR / (1 - _PRIOR)))
        nn.init.normal_(self.conv_box.weight, std=0.001)

    def forward(self, batch: Batch) -> AnchorPredictions:
        def per_anchor(branch: nn.Conv2d) -> Tensor:
            maps = branch(batch["spatial_features_2d"])
            values = maps.permute(0, 2, 3, 1).reshape(len(maps), -1, maps.shape[1] // self.anchors.per_cell)
            return values.to(self.code_weights.dtype)  # out of half precision

        logits, codes = per_anchor(self.conv_cls), per_anchor(self.conv_box)
        return AnchorPredictions(logits, codes, per_anchor(self.conv_dir_cls) if self.conv_dir_cls else None)

    def losses(self, predictions: AnchorPredictions, batch: Batch) -> dict[str, Tensor]:
        return self.losses_for(predictions, self.anchors.match(batch["gt_boxes"]))

    def losses_for(self, predictions: AnchorPredictions, matches: Matches) -> dict[str, Tensor]:
        settings, weights = self.settings, self.settings.loss_config.loss_weights
        logits, codes, directions = predictions
        positive = matches.labels > 0
        share = 1 / (positive.sum(1).clamp(min=1) * len(positive)).to(logits.dtype)

        def mean_over_frames(loss: Tensor, counted: Tensor) -> Tensor:
            return (loss.where(counted[..., None], 0).sum((1, 2)) * share).sum()

        is_class = matches.labels[..., None] == torch.arange(1, logits.shape[2] + 1, device=logits.device)
        focal = sigmoid_focal_loss(logits, is_class)
        offsets, turn = (codes - encode_boxes(matches.boxes, self.anchors.boxes())).split([6, 1], dim=-1)
        # The sine makes a box and its half turn equal; the direction bin tells them apart.
        regression = smooth_l1_loss(torch.cat([offsets, turn.sin()], dim=-1) * self.code_weights)
        terms = {
            "rpn_loss_cls": weights.cls_weight * mean_over_frames(focal, matches.labels != IGNORED),
            "rpn_loss_loc": weights.loc_weight * mean_over_frames(regression, positive),
        }
        if directions is not None:
            bins = direction_bin(matches.boxes[..., 6:7], settings.dir_offset, settings.num_dir_bins)
            entropy = directions.logsumexp(-1, keepdim=True) - directions.gather(-1, bins)
            terms["rpn_loss_dir"] = weights.dir_weight * mean_over_frames(entropy, positive)
        return terms

    def decode(self, predictions: AnchorPredictions) -> Candidates:
        settings, boxes = self.settings, decode_boxes(predictions.codes, self.anchors.boxes())
        if predictions.directions is not None:
            sectors = settings.dir_offset, settings.dir_limit_offset, settings.num_dir_bins
            boxes[..., 6] = turn_into_bin(boxes[..., 6], predictions.directions.argmax(-1), *sectors)
        return Candidates(boxes, predictions.logits)
