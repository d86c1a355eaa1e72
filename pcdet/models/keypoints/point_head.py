"""The head that tells which keypoints lie on objects."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import PointHead, register
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.layout import Layout
from pcdet.models.targets.losses import sigmoid_focal_loss
from pcdet.ops import points_in_boxes

_MARGIN = 1e-5  # metres


class PointTargetSettings(config.Settings):
    """How keypoints are labelled."""

    gt_extra_width: tuple[float, float, float] = (0.2, 0.2, 0.2)
    """Metres that are added to a box's length, width and height. A keypoint in the shell between the box and the larger
    one counts as neither foreground nor background."""


class PointLossWeightSettings(config.LowerCaseSettings):
    """The weights of a point head's losses."""

    point_cls_weight: NonNegativeFloat = 1.0
    """The weight of the keypoints' classification loss."""


class PointLossSettings(config.Settings):
    """A point head's losses."""

    inert_keys = ("LOSS_REG",)  # this head regresses nothing

    loss_weights: PointLossWeightSettings = PointLossWeightSettings()
    """The weight of each loss."""


@register("POINT_HEAD")
class PointHeadSimple(PointHead):
    """Predicts whether each keypoint lies on an object (the keypoint weighting of PV-RCNN; Shi et al., 2020).

    The second stage weighs the keypoints' features with this, so that background counts for less. It reads a row of
    features for each keypoint, `[B * K, C]`, and gives `point_logits`, `[B * K]`.
    """

    class Settings(config.Settings):
        """The keys of PointHeadSimple."""

        class_agnostic: Literal[True] = True
        """The head has one score for all classes."""
        cls_fc: tuple[PositiveInt, ...] = (256, 256)
        """The widths of the hidden layers."""
        use_point_features_before_fusion: bool = False
        """Whether the head reads all that was pooled at a keypoint, instead of the narrower fused features."""
        target_config: PointTargetSettings = PointTargetSettings()
        """How keypoints are labelled."""
        loss_config: PointLossSettings = PointLossSettings()
        """The loss."""

    needs: tuple[str, ...] = ("keypoints", "point_features")
    gives = ("point_logits",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout)
        self.settings = settings
        pooled_channels, in_channels = layout.needed_keypoints("PointHeadSimple")
        if settings.use_point_features_before_fusion:
            in_channels = pooled_channels
            self.needs = ("keypoints", "point_features_before_fusion")
        widths = (in_channels, *settings.cls_fc)
        self.cls_layers = fully_connected(in_channels, settings.cls_fc)
        self.cls_layers.append(nn.Linear(widths[-1], 1))

    def forward(self, batch: Batch) -> Batch:
        if self.settings.use_point_features_before_fusion:
            logits = self.cls_layers(batch["point_features_before_fusion"])
        else:
            logits = self.cls_layers(batch["point_features"])
        batch["point_logits"] = logits[:, 0].to(batch["keypoints"].dtype)  # out of half precision
        return batch

    def labels(self, keypoints: Tensor, gt_boxes: Tensor) -> Tensor:
        """Label the keypoints.

        Args:
            keypoints: `[B, K, 3]`, in metres.
            gt_boxes: `[B, M, 8 or more]`, as in a batch.

        Returns:
            `[B * K]` int64: 1 in a box, -1 just outside one, and otherwise 0.
        """
        enlarged = gt_boxes.clone()
        for axis, extra_width in enumerate(self.settings.target_config.gt_extra_width):
            enlarged[..., 3 + axis] += extra_width
        is_inside = _in_any_box(keypoints, gt_boxes)
        is_near = _in_any_box(keypoints, enlarged)
        return 2 * is_inside.long() - is_near.long()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """A focal loss, divided by the number of keypoints on objects."""
        labels = self.labels(batch["keypoints"], batch["gt_boxes"])
        is_foreground = labels > 0
        total = sigmoid_focal_loss(batch["point_logits"], is_foreground).where(labels >= 0, 0).sum()
        weight = self.settings.loss_config.loss_weights.point_cls_weight
        return {"point_loss_cls": weight * total / is_foreground.sum().clamp(min=1)}


def _in_any_box(keypoints: Tensor, gt_boxes: Tensor) -> Tensor:
    """`[B * K]` bool. Rows of padding, whose class is 0, hold no point."""
    masks = [points_in_boxes(points, boxes, _MARGIN) for points, boxes in zip(keypoints, gt_boxes, strict=True)]
    is_object = gt_boxes[..., -1:] > 0
    return (torch.stack(masks) & is_object).any(1).flatten()
