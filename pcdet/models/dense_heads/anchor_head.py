"""Heads that score and refine a fixed set of boxes, the anchors, at every cell of the map."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from pcdet.models.batch import Batch
from pcdet.models.component import DenseHead, register
from pcdet.models.dense_heads.anchor_settings import AnchorHeadSettings
from pcdet.models.layers.side_by_side import side_by_side
from pcdet.models.layout import Layout
from pcdet.models.postprocess.selection import Candidates
from pcdet.models.targets.anchors import Anchors
from pcdet.models.targets.box_coder import decode_boxes, direction_bin, encode_boxes, turn_into_bin
from pcdet.models.targets.losses import (
    code_error,
    code_weights,
    label_boxes,
    sigmoid_focal_loss,
    smooth_l1_loss,
    worth_computing,
)
from pcdet.ops.reference.anchors import BACKGROUND, IGNORED

PRIOR_LOGIT = -math.log(99)  # every anchor scores 0.01 before training


class AnchorPredictions(NamedTuple):
    """An anchor head's outputs, in the order of `Anchors.boxes`.

    Attributes:
        logits: `[B, anchors, classes]`.
        codes: `[B, anchors, code size]`: each box, relative to its anchor.
        directions: `[B, anchors, bins]` logits, or None without a direction branch.
    """

    logits: Tensor
    codes: Tensor
    directions: Tensor | None


class AnchorHead(DenseHead):
    """The anchors, the losses and the decoding of an anchor head. A subclass has the layers.

    Args:
        settings: The head's block of the config.
        layout: The map that the head reads.
        half_turns_are_equal: Whether the box loss forgives a heading that is off by a half turn, and leaves that to
            the direction bins.

    Attributes:
        code_size: The values of a box's code.
        direction_bins: The logits of the direction branch for each anchor, or 0 if there is no such branch.
    """

    needs = ("spatial_features_2d",)
    code_weights: Tensor

    def __init__(self, settings: AnchorHeadSettings, layout: Layout, half_turns_are_equal: bool) -> None:
        super().__init__(layout)
        self.settings = settings
        self.coder = settings.target_assigner_config.box_coder_config
        self.anchors = Anchors(settings.anchor_generator_config, layout)
        self._half_turns_are_equal = half_turns_are_equal

        self.code_size: int = self.coder.code_size
        if self.coder.encode_angle_by_sincos:
            self.code_size += 1
        self.direction_bins = 0
        if settings.use_direction_classifier is not None:
            self.direction_bins = settings.num_dir_bins

        weights = code_weights(settings.loss_config.loss_weights.code_weights, self.code_size)
        self.register_buffer("code_weights", weights, persistent=False)

    def predictions(self, logits: Tensor, codes: Tensor, directions: Tensor | None = None) -> AnchorPredictions:
        """Flatten outputs of shape `[B, cells, anchors per cell, values]`, and take them out of half precision."""

        def flatten(values: Tensor) -> Tensor:
            return values.flatten(1, 2).to(self.code_weights.dtype)

        if directions is None:
            return AnchorPredictions(flatten(logits), flatten(codes), None)
        return AnchorPredictions(flatten(logits), flatten(codes), flatten(directions))

    def losses(self, predictions: AnchorPredictions, batch: Batch) -> dict[str, Tensor]:
        """The losses of the classes, the boxes and the directions. A frame's are divided by its positive anchors."""
        weights = self.settings.loss_config.loss_weights
        matches = self.anchors.match(label_boxes(batch["gt_boxes"], self.coder.code_size))
        is_positive = matches.labels > BACKGROUND
        frames = len(is_positive)
        frame_weights = 1 / (is_positive.sum(1).clamp(min=1) * frames).to(predictions.logits.dtype)
        anchor_weights = frame_weights[:, None].expand_as(is_positive)

        class_losses = self._class_losses(predictions.logits, matches.labels, is_positive)
        class_loss = _weighted_sum(class_losses, matches.labels != IGNORED, anchor_weights)
        terms = {"rpn_loss_cls": weights.cls_weight * class_loss}

        # Only positive anchors learn a box and a direction.
        kept = worth_computing(is_positive)
        gt_boxes = matches.boxes[kept]
        anchors = self.anchors.boxes().expand(frames, -1, -1)[kept]
        box_losses = self._box_losses(predictions.codes[kept], gt_boxes, anchors)
        terms["rpn_loss_loc"] = weights.loc_weight * _weighted_sum(box_losses, is_positive[kept], anchor_weights[kept])
        if predictions.directions is not None:
            direction_losses = self._direction_losses(predictions.directions[kept], gt_boxes)
            direction_loss = _weighted_sum(direction_losses, is_positive[kept], anchor_weights[kept])
            terms["rpn_loss_dir"] = weights.dir_weight * direction_loss
        return terms

    def _class_losses(self, logits: Tensor, labels: Tensor, is_positive: Tensor) -> Tensor:
        """Each anchor's focal loss, summed over the classes."""
        weights = self.settings.loss_config.loss_weights
        all_labels = torch.arange(1, logits.shape[2] + 1, device=logits.device)
        balance = torch.where(is_positive, weights.pos_cls_weight, weights.neg_cls_weight)
        return sigmoid_focal_loss(logits, labels[..., None] == all_labels).sum(2) * balance

    def _box_losses(self, codes: Tensor, gt_boxes: Tensor, anchors: Tensor) -> Tensor:
        """Each anchor's regression loss, summed over the code's values."""
        errors = code_error(codes, encode_boxes(gt_boxes, anchors, self.coder.encode_angle_by_sincos))
        if self._half_turns_are_equal:  # the sine is zero for both, and the direction bin tells them apart
            errors = torch.cat([errors[..., :6], errors[..., 6:7].sin(), errors[..., 7:]], dim=-1)
        errors = errors * self.code_weights
        if self.settings.loss_config.reg_loss_type == "WeightedL1Loss":
            return errors.abs().sum(-1)
        return smooth_l1_loss(errors).sum(-1)

    def _direction_losses(self, logits: Tensor, gt_boxes: Tensor) -> Tensor:
        """Each anchor's cross-entropy over the direction bins."""
        bins = direction_bin(gt_boxes[..., 6:7], self.settings.dir_offset, self.settings.num_dir_bins)
        cross_entropy = logits.logsumexp(-1, keepdim=True) - logits.gather(-1, bins)
        return cross_entropy.squeeze(-1)

    def decode(self, predictions: AnchorPredictions) -> Candidates:
        """Every anchor's box, turned to face the way that its direction bin says."""
        settings = self.settings
        boxes = decode_boxes(predictions.codes, self.anchors.boxes(), self.coder.encode_angle_by_sincos)
        if predictions.directions is not None:
            bins = predictions.directions.argmax(-1)
            boxes[..., 6] = turn_into_bin(
                boxes[..., 6], bins, settings.dir_offset, settings.dir_limit_offset, settings.num_dir_bins
            )
        return Candidates(boxes, predictions.logits)


@register("DENSE_HEAD")
class AnchorHeadSingle(AnchorHead):
    """Scores and refines the anchors of all classes at once (SECOND; Yan, Mao and Li, 2018).

    Every cell has a few anchors of each class's typical size. Three 1x1 convolutions give each anchor its class scores,
    a correction of its box, and a direction bin that tells its front from its back.

    It reads `spatial_features_2d`, `[B, C, y, x]`, and predicts `[B, y * x * anchors per cell, values]`.
    """

    class Settings(AnchorHeadSettings):
        """The keys of `AnchorHeadSingle`."""

        use_multihead: Literal[False] = False
        """For a head for each group of classes, use `AnchorHeadMulti`."""

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout, half_turns_are_equal=True)

        def branch(values_per_anchor: int) -> nn.Conv2d:
            return nn.Conv2d(layout.channels, self.anchors.per_cell * values_per_anchor, 1)

        self.conv_cls = branch(len(layout.class_names))
        self.conv_box = branch(self.code_size)
        self.conv_dir_cls: nn.Conv2d | None = None
        if self.direction_bins:
            self.conv_dir_cls = branch(self.direction_bins)
        nn.init.constant_(self.conv_cls.get_parameter("bias"), PRIOR_LOGIT)
        nn.init.normal_(self.conv_box.weight, std=0.001)  # so that the boxes start close to their anchors

    def forward(self, batch: Batch) -> AnchorPredictions:
        """Run the three convolutions on the map."""
        branches = [self.conv_cls, self.conv_box]
        if self.conv_dir_cls is not None:
            branches.append(self.conv_dir_cls)
        maps = side_by_side(branches, batch["spatial_features_2d"])
        return self.predictions(*(per_anchor(branch_map, self.anchors.per_cell) for branch_map in maps))


def per_anchor(maps: Tensor, anchors: int) -> Tensor:
    """`[B, anchors * values, y, x]` -> `[B, cells, anchors, values]`."""
    return maps.flatten(2).mT.unflatten(2, (anchors, -1))


def _weighted_sum(losses: Tensor, counted: Tensor, weights: Tensor) -> Tensor:
    """The sum of the `counted` anchors' losses. All three have one value for each anchor."""
    return (losses.where(counted, 0) * weights).sum()
