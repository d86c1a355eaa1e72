"""Heads that predict for each point: whether it lies on an object, where in that object, and the object's box."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcdet.config.settings import Widths
from pcdet.errors import ConfigError
from pcdet.models.batch import Batch
from pcdet.models.component import PointHead, register
from pcdet.models.keypoints.point_head_settings import BoxHeadSettings, PartHeadSettings, PointHeadSettings
from pcdet.models.layers.blocks import fully_connected
from pcdet.models.layers.rows import RowNetwork
from pcdet.models.layout import Layout
from pcdet.models.point_rows import PointRows
from pcdet.models.postprocess.selection import Candidates
from pcdet.models.roi_heads.local_frame import points_into_frame
from pcdet.models.targets.losses import code_weights, label_boxes, sigmoid_focal_loss, smooth_l1_loss
from pcdet.models.targets.points import CODE_SIZE, decode_at_points, encode_at_points, holding_boxes
from pcdet.ops.transfers import constant


class PointTargets(NamedTuple):
    """What N points should predict.

    Attributes:
        labels: `[N]` int64: the class of the box that holds the point, or 1 if the head does not tell classes apart.
            It is -1 just outside a box, and otherwise 0.
        boxes: `[N, 7]`: that box. Where there is none, it is a finite stand-in.
    """

    labels: Tensor
    boxes: Tensor


class PointHeadBase(PointHead):
    """What the point heads share. The settings say which of the three branches there are.

    It reads a row of features for each of N points, and gives `point_logits`, `[N]`: each one's highest logit. Its
    losses are divided by the number of points on objects, which in a split batch is that of each part.

    Args:
        settings: The head's.
        layout: The layout that the earlier slots pass on.
        part_fc: The hidden widths of the branch for the point's place in its box, or None for no such branch.
        box_fc: Likewise for the box.
    """

    gives: tuple[str, ...] = ("point_logits", "point_class_logits")

    def __init__(
        self, settings: PointHeadSettings, layout: Layout, part_fc: Widths | None = None, box_fc: Widths | None = None
    ) -> None:
        super().__init__(layout)
        self.settings = settings
        pooled_channels, in_channels = layout.needed_keypoints(type(self).__name__)
        self._input = "point_features"
        if settings.use_point_features_before_fusion:
            self._input = "point_features_before_fusion"
            in_channels = pooled_channels
        self.needs = (layout.point_key, self._input)

        self._classes = 1 if settings.class_agnostic else len(layout.class_names)
        self.cls_layers = _branch(in_channels, settings.cls_fc, self._classes)
        if part_fc is not None:
            self.part_reg_layers = _branch(in_channels, part_fc, 3)
            self.gives += ("point_part_logits",)
        if box_fc is not None:
            self._mean_sizes = _checked_mean_sizes(settings, layout)
            self._code_weights = code_weights(settings.loss_config.loss_weights.code_weights, CODE_SIZE).tolist()
            self.box_layers = _branch(in_channels, box_fc, CODE_SIZE)
            self.gives += ("point_box_codes", "candidates")

    def forward(self, batch: Batch) -> Batch:
        features = batch[self._input]  # type: ignore[literal-required]
        full_precision = next(self.parameters()).dtype
        batch["point_class_logits"] = self.cls_layers(features).to(full_precision)
        batch["point_logits"] = batch["point_class_logits"].max(1).values
        if "point_part_logits" in self.gives:
            batch["point_part_logits"] = self.part_reg_layers(features).to(full_precision)
        if "point_box_codes" in self.gives:
            batch["point_box_codes"] = self.box_layers(features).to(full_precision)
        return batch

    def targets(self, points: PointRows, gt_boxes: Tensor) -> PointTargets:
        """Find the first of `gt_boxes`, `[B, M, 8 or more]` as in a batch, that holds each point."""
        gt_boxes = label_boxes(gt_boxes, 7)
        is_object = gt_boxes[..., -1] > 0
        rows = holding_boxes(points, gt_boxes, is_object)
        extra_width = constant((0, 0, 0, *self.settings.target_config.gt_extra_width, 0, 0), like=gt_boxes)
        is_near = holding_boxes(points, gt_boxes + extra_width, is_object) >= 0

        held = gt_boxes[points.frames, rows].where(rows[:, None] >= 0, 1)
        classes = held[:, -1].long().clamp(max=self._classes)
        return PointTargets(classes.where(rows >= 0, -is_near.long()), held[:, :7])

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """A focal loss for all points, and the other branches' for the points on objects."""
        points = PointRows.of_batch(batch, self.layout)
        labels, boxes = self.targets(points, batch["gt_boxes"])
        is_foreground = labels[:, None] > 0
        count = is_foreground.sum().clamp(min=1)
        weights = self.settings.loss_config.loss_weights

        logits = batch["point_logits"][:, None] if self._classes == 1 else batch["point_class_logits"]
        is_target = labels[:, None] == torch.arange(1, self._classes + 1, device=labels.device)
        total = sigmoid_focal_loss(logits, is_target).where(labels[:, None] >= 0, 0).sum()
        terms = {"point_loss_cls": weights.point_cls_weight * total / count}
        if "point_part_logits" in self.gives:
            parts = (points_into_frame(points.xyz, boxes) / boxes[:, 3:6] + 0.5).where(is_foreground, 0)
            errors = functional.binary_cross_entropy_with_logits(batch["point_part_logits"], parts, reduction="none")
            terms["point_loss_part"] = weights.point_part_weight * errors.where(is_foreground, 0).sum() / (3 * count)
        if "point_box_codes" in self.gives:
            codes = batch["point_box_codes"]
            errors = codes - encode_at_points(boxes, points.xyz, self._sizes_of(labels.clamp(min=1) - 1, like=codes))
            errors = smooth_l1_loss(errors.where(is_foreground, 0) * constant(self._code_weights, like=codes))
            terms["point_loss_box"] = weights.point_box_weight * errors.sum() / count
        return terms

    def candidates(self, batch: Batch) -> Candidates:
        """A box for each point. Every frame gets those of all points, with the other frames' ruled out."""
        xyz, frames, batch_size = PointRows.of_batch(batch, self.layout)
        logits = batch["point_class_logits"]
        boxes = decode_at_points(batch["point_box_codes"], xyz, self._sizes_of(logits.argmax(1), like=logits))
        is_own = frames == torch.arange(batch_size, device=frames.device)[:, None]
        logits = logits.where(is_own[..., None], -torch.inf)
        # One more that is ruled out, so that a batch without points has a row too.
        boxes = functional.pad(boxes, (0, 0, 0, 1)).expand(batch_size, -1, -1)
        return Candidates(boxes, functional.pad(logits, (0, 0, 0, 1), value=-torch.inf))

    def _sizes_of(self, classes: Tensor, like: Tensor) -> Tensor | None:
        """`[N, 3]`: the usual sizes of `classes: [N]`, counted from 0, if the boxes are coded against such."""
        if self._mean_sizes is None:
            return None
        return constant(self._mean_sizes, like)[classes]


@register("POINT_HEAD")
class PointHeadSimple(PointHeadBase):
    """Predicts whether each keypoint lies on an object (the keypoint weighting of PV-RCNN; Shi et al., 2020).

    The second stage weighs the keypoints' features with this, so that background counts for less.
    """

    class Settings(PointHeadSettings):
        """The keys of PointHeadSimple."""

        class_agnostic: Literal[True] = True
        """The head has one score for all classes."""

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(settings, layout)


@register("POINT_HEAD")
class PointHeadBox(PointHeadBase):
    """Lets every point propose the box of the object that it lies on (PointRCNN; Shi, Wang and Li, 2019)."""

    Settings = BoxHeadSettings

    def __init__(self, settings: BoxHeadSettings, layout: Layout) -> None:
        super().__init__(settings, layout, box_fc=settings.reg_fc)


@register("POINT_HEAD")
class PointIntraPartOffsetHead(PointHeadBase):
    """Predicts where in its object each point lies, which the labels teach for free (Part-A2; Shi et al., 2020).

    It gives `point_part_logits`, `[N, 3]`. With a `BOX_CODER` it also proposes boxes, so that no anchors are needed.
    """

    Settings = PartHeadSettings

    def __init__(self, settings: PartHeadSettings, layout: Layout) -> None:
        box_fc = settings.reg_fc if settings.target_config.box_coder else None
        super().__init__(settings, layout, settings.part_fc, box_fc)


def _branch(in_channels: int, widths: Widths, out_channels: int) -> RowNetwork:
    return RowNetwork(*fully_connected(in_channels, widths), nn.Linear((in_channels, *widths)[-1], out_channels))


def _checked_mean_sizes(settings: PointHeadSettings, layout: Layout) -> tuple[tuple[float, ...], ...] | None:
    """Each class's usual size, for a head that proposes boxes."""
    classes = len(layout.class_names)
    if settings.class_agnostic and classes > 1:
        problem = "MODEL.POINT_HEAD proposes boxes, but cannot tell their classes"
        raise ConfigError(problem, fix="set CLASS_AGNOSTIC: false")
    coder = settings.target_config.box_coder_config
    if not coder.use_mean_size:
        return None
    if len(coder.mean_size) != classes:
        where = "MODEL.POINT_HEAD.TARGET_CONFIG.BOX_CODER_CONFIG"
        problem = f"{where}.mean_size has {len(coder.mean_size)} sizes, but CLASS_NAMES has {classes} classes"
        raise ConfigError(problem, fix="give a length, a width and a height for each, or set use_mean_size: false")
    return coder.mean_size
