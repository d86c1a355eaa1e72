import math
from typing import Any, Literal, NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import DenseHead, Layout, register
from pcdet.models.postprocess.selection import Candidates
from pcdet.models.targets.anchors import IGNORED, Anchors, AnchorSettings, Matches
from pcdet.models.targets.box_coder import decode_boxes, direction_bin, encode_boxes, turn_into_bin
from pcdet.models.targets.losses import (
    code_error,
    code_weights,
    label_boxes,
    sigmoid_focal_loss,
    smooth_l1_loss,
    worth_computing,
)
from pcdet.sparse.fused_norm import side_by_side

PRIOR_LOGIT = -math.log(99)  # every anchor scores 0.01 before training


class Coder(config.LowerCaseSettings):
    code_size: Literal[7, 9] = 7  # 9 with velocities
    encode_angle_by_sincos: bool = False


class TargetAssigner(config.Settings):
    inert_keys = ("SAMPLE_SIZE",)  # read only when anchors are sampled

    name: Literal["AxisAlignedTargetAssigner"] = "AxisAlignedTargetAssigner"
    pos_fraction: Literal[-1] = -1
    norm_by_num_examples: Literal[False] = False
    match_height: Literal[False] = False
    box_coder: Literal["ResidualCoder"] = "ResidualCoder"
    box_coder_config: Coder = Coder()


class LossWeights(config.LowerCaseSettings):
    cls_weight: NonNegativeFloat = 1.0
    pos_cls_weight: NonNegativeFloat = 1.0
    neg_cls_weight: NonNegativeFloat = 1.0
    loc_weight: NonNegativeFloat = 2.0
    dir_weight: NonNegativeFloat = 0.2
    code_weights: tuple[float, ...] | None = None  # by default ones


class Loss(config.Settings):
    reg_loss_type: Literal["WeightedSmoothL1Loss", "WeightedL1Loss"] = "WeightedSmoothL1Loss"
    loss_weights: LossWeights = LossWeights()


class AnchorPredictions(NamedTuple):
    logits: Tensor  # [B, anchors, classes]
    codes: Tensor  # [B, anchors, code size]
    directions: Tensor | None  # [B, anchors, bins] logits


class AnchorHead(DenseHead):
    """Anchors, losses and decoding. A subclass has the layers."""

    class Settings(config.Settings):
        class_agnostic: Literal[False] = False
        use_direction_classifier: bool | None = None  # as in OpenPCDet, even `false` builds the branch
        dir_offset: float = 0.78539
        dir_limit_offset: float = 0.0
        num_dir_bins: PositiveInt = 2
        anchor_generator_config: tuple[AnchorSettings, ...]
        target_assigner_config: TargetAssigner = TargetAssigner()
        loss_config: Loss = Loss()

    code_weights: Tensor

    def __init__(self, settings: Settings, layout: Layout, half_turns_are_equal: bool) -> None:
        super().__init__(layout)
        self.settings, self.coder = settings, settings.target_assigner_config.box_coder_config
        self.anchors = Anchors(settings.anchor_generator_config, layout)
        self._half_turns_are_equal = half_turns_are_equal
        self.code_size = self.coder.code_size + self.coder.encode_angle_by_sincos
        self.direction_bins = 0 if settings.use_direction_classifier is None else settings.num_dir_bins
        weights = code_weights(settings.loss_config.loss_weights.code_weights, self.code_size)
        self.register_buffer("code_weights", weights, persistent=False)

    def predictions(self, logits: Tensor, codes: Tensor, directions: Tensor | None) -> AnchorPredictions:
        """From `[B, cells, anchors per cell, values]`, and out of half precision."""

        def flat(values: Tensor) -> Tensor:
            return values.flatten(1, 2).to(self.code_weights.dtype)

        return AnchorPredictions(flat(logits), flat(codes), None if directions is None else flat(directions))

    def losses(self, predictions: AnchorPredictions, batch: Batch) -> dict[str, Tensor]:
        return self.losses_for(predictions, self.anchors.match(label_boxes(batch["gt_boxes"], self.coder.code_size)))

    def losses_for(self, predictions: AnchorPredictions, matches: Matches) -> dict[str, Tensor]:
        settings, weights = self.settings, self.settings.loss_config.loss_weights
        logits, codes, directions = predictions
        positive = matches.labels > 0
        share = 1 / (positive.sum(1).clamp(min=1) * len(positive)).to(logits.dtype)

        def mean_over_frames(loss: Tensor, counted: Tensor, kept: Any = ...) -> Tensor:
            return (loss.sum(-1).where(counted[kept], 0) * share[:, None].expand_as(counted)[kept]).sum()

        is_class = matches.labels[..., None] == torch.arange(1, logits.shape[2] + 1, device=logits.device)
        balance = torch.where(positive, weights.pos_cls_weight, weights.neg_cls_weight)[..., None]
        focal = sigmoid_focal_loss(logits, is_class).sum(2, keepdim=True) * balance
        kept = worth_computing(positive)
        boxes, anchors = matches.boxes[kept], self.anchors.boxes().expand(len(codes), -1, -1)[kept]
        error = code_error(codes[kept], encode_boxes(boxes, anchors, self.coder.encode_angle_by_sincos))
        if self._half_turns_are_equal:  # the direction bin tells them apart
            error = torch.cat([error[..., :6], error[..., 6:7].sin(), error[..., 7:]], dim=-1)
        distance = torch.abs if settings.loss_config.reg_loss_type == "WeightedL1Loss" else smooth_l1_loss
        terms = {
            "rpn_loss_cls": weights.cls_weight * mean_over_frames(focal, matches.labels != IGNORED),
            "rpn_loss_loc": weights.loc_weight * mean_over_frames(distance(error * self.code_weights), positive, kept),
        }
        if directions is not None:
            directions, bins = (
                directions[kept],
                direction_bin(boxes[..., 6:7], settings.dir_offset, settings.num_dir_bins),
            )
            entropy = directions.logsumexp(-1, keepdim=True) - directions.gather(-1, bins)
            terms["rpn_loss_dir"] = weights.dir_weight * mean_over_frames(entropy, positive, kept)
        return terms

    def decode(self, predictions: AnchorPredictions) -> Candidates:
        settings = self.settings
        boxes = decode_boxes(predictions.codes, self.anchors.boxes(), self.coder.encode_angle_by_sincos)
        if predictions.directions is not None:
            sectors = settings.dir_offset, settings.dir_limit_offset, settings.num_dir_bins
            boxes[..., 6] = turn_into_bin(boxes[..., 6], predictions.directions.argmax(-1), *sectors)
        return Candidates(boxes, predictions.logits)


@register("DENSE_HEAD")
class AnchorHeadSingle(AnchorHead):
    """Class scores, a box and a direction for every anchor, each from one 1x1 convolution."""

    class Settings(AnchorHead.Settings):
        use_multihead: Literal[False] = False

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout, half_turns_are_equal=True)

        def branch(values_per_anchor: int) -> nn.Conv2d:
            return nn.Conv2d(layout.channels, self.anchors.per_cell * values_per_anchor, 1)

        self.conv_cls = branch(len(layout.class_names))
        self.conv_box = branch(self.code_size)
        self.conv_dir_cls = branch(self.direction_bins) if self.direction_bins else None
        nn.init.constant_(self.conv_cls.get_parameter("bias"), PRIOR_LOGIT)
        nn.init.normal_(self.conv_box.weight, std=0.001)

    def forward(self, batch: Batch) -> AnchorPredictions:
        branches = [own for own in (self.conv_cls, self.conv_box, self.conv_dir_cls) if own is not None]
        maps = side_by_side(branches, batch["spatial_features_2d"])
        logits, codes, *directions = (per_anchor(own, self.anchors.per_cell) for own in maps)
        return self.predictions(logits, codes, directions[0] if directions else None)


def per_anchor(maps: Tensor, anchors: int) -> Tensor:
    """`[B, anchors * values, y, x]` -> `[B, cells, anchors, values]`."""
    return maps.flatten(2).mT.unflatten(2, (anchors, -1))
