"""What all second stages share: picking RoIs, their targets, the losses and decoding."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from pcdet.models.component import Component
from pcdet.models.layout import Layout
from pcdet.models.postprocess.selection import Candidates, Selected
from pcdet.models.roi_heads.box_losses import corner_loss, overlap_loss
from pcdet.models.roi_heads.local_frame import as_anchors, into_frame, out_of_frame
from pcdet.models.roi_heads.proposals import Rois, RoITargets, as_rois, match, propose, sample
from pcdet.models.roi_heads.settings import RoIHeadSettings
from pcdet.models.targets.box_coder import decode_boxes, encode_boxes
from pcdet.models.targets.losses import code_weights, label_boxes, smooth_l1_loss


class RoIPrediction(NamedTuple):
    """What a second stage predicts for the R RoIs of each of B frames.

    Attributes:
        logits: `[B * R, 1]`, each RoI's score before the sigmoid.
        codes: `[B * R, 7]`, the box as residuals in the RoI's frame. None keeps the RoI's box.
    """

    logits: Tensor
    codes: Tensor | None


class RoIHead(Component):
    """A second stage: it looks again at the first stage's best boxes, the regions of interest (RoIs).

    A subclass has the layers. Its `forward(batch, rois)` takes the RoIs' boxes, `[B, R, 7]` in the LiDAR frame, and
    returns a list of `RoIPrediction`. The first gives the detections; any others are only trained.

    The detector calls `propose`, in training also `targets`, then `forward`, and lastly `losses` or `decode`.
    Components that need `rois` run before `forward`.

    Args:
        settings: The head's settings, whose class derives from `RoIHead.Settings`.
        layout: The layout that the earlier slots pass on.

    Attributes:
        prediction_weights: The weight of each prediction's losses.
    """

    Settings: ClassVar[type[RoIHeadSettings]] = RoIHeadSettings
    prediction_weights: ClassVar[tuple[float, ...]] = (1.0,)
    code_weights: Tensor

    def __init__(self, settings: RoIHeadSettings, layout: Layout) -> None:
        super().__init__(layout)
        self.settings = settings
        weights = code_weights(settings.loss_config.loss_weights.code_weights, 7)
        self.register_buffer("code_weights", weights, persistent=False)

    def propose(self, candidates: Candidates) -> Rois:
        """Pick the RoIs by NMS, unless the first stage has `Selected` them.

        Args:
            candidates: The first stage's boxes.

        Returns:
            The RoIs: `boxes`, `[B, R, 7]`, and `labels`, `[B, R]` counted from 1, both padded with zeros.
        """
        if isinstance(candidates, Selected):
            return as_rois(candidates)
        return propose(candidates, self.settings.needed_nms(self.training))

    @torch.no_grad()
    def targets(self, rois: Rois, gt_boxes: Tensor) -> RoITargets:
        """Match the RoIs with the labels, and draw the sample to learn from.

        Args:
            rois: What `propose` returned.
            gt_boxes: `[B, M, 8 or more]`, as in a batch.

        Returns:
            The sampled `rois`, each with its label's box in `gt_boxes` and their 3D overlap in `iou`.
        """
        sampling = self.settings.target_config
        return sample(match(rois, label_boxes(gt_boxes, 7), sampling), sampling)

    def losses(self, predictions: list[RoIPrediction], targets: RoITargets) -> dict[str, Tensor]:
        """Compute the losses. Each is a mean over the RoIs at hand, so in a micro-batch over its own.

        Args:
            predictions: What `forward` returned for the sampled RoIs.
            targets: What `targets` returned.

        Returns:
            Weighted scalar terms by their names in the log.
        """
        terms: dict[str, Tensor] = {}
        for weight, prediction in zip(self.prediction_weights, predictions, strict=True):
            for name, term in self._losses_of(prediction, targets).items():
                terms[name] = terms.get(name, 0) + weight * term
        return terms

    def decode(self, predictions: list[RoIPrediction], rois: Rois) -> Candidates:
        """Turn the first prediction into boxes in the LiDAR frame.

        A box keeps its RoI's class, and takes its score from this stage alone. Padding gives no box.

        Args:
            predictions: What `forward` returned.
            rois: The RoIs that it was given.

        Returns:
            One candidate for each RoI.
        """
        logits, codes = self._by_frame(predictions[0], rois)
        boxes = rois.boxes
        if codes is not None:
            boxes = out_of_frame(decode_boxes(codes, as_anchors(rois.boxes)), rois.boxes)
        classes = torch.arange(1, len(self.layout.class_names) + 1, device=logits.device)
        is_its_class = rois.labels[..., None] == classes
        return Candidates(boxes, logits[..., None].where(is_its_class, -torch.inf))

    def _by_frame(self, prediction: RoIPrediction, rois: Rois) -> RoIPrediction:
        """The logits as `[B, R]` and the codes as `[B, R, 7]`, both out of half precision."""
        shape = rois.labels.shape
        dtype = self.code_weights.dtype
        codes = prediction.codes
        if codes is not None:
            codes = codes.reshape(*shape, 7).to(dtype)
        return RoIPrediction(prediction.logits.reshape(shape).to(dtype), codes)

    def _losses_of(self, prediction: RoIPrediction, targets: RoITargets) -> dict[str, Tensor]:
        weights = self.settings.loss_config.loss_weights
        logits, codes = self._by_frame(prediction, targets.rois)
        score_loss = self._score_loss(logits, targets.iou)
        if codes is None:
            return {"rcnn_loss_iou": weights.rcnn_iou_weight * score_loss}
        return {"rcnn_loss_cls": weights.rcnn_cls_weight * score_loss, **self._box_losses(codes, targets)}

    def _score_loss(self, logits: Tensor, iou: Tensor) -> Tensor:
        """The score learns how well a RoI fits, so that NMS prefers the more accurate of two boxes."""
        sampling = self.settings.target_config
        if sampling.cls_score_type == "cls":
            is_object = iou > sampling.cls_fg_thresh
            is_learnt = (iou <= sampling.cls_bg_thresh) | (iou >= sampling.cls_fg_thresh)
            losses = nn.functional.binary_cross_entropy_with_logits(logits, is_object.to(logits), reduction="none")
            return losses.where(is_learnt, 0).sum() / is_learnt.sum().clamp(min=1)
        quality = (iou - sampling.cls_bg_thresh) / (sampling.cls_fg_thresh - sampling.cls_bg_thresh)
        return nn.functional.binary_cross_entropy_with_logits(logits, quality.clamp(0, 1))

    def _box_losses(self, codes: Tensor, targets: RoITargets) -> dict[str, Tensor]:
        """Only the RoIs that overlap their label well learn its box."""
        loss_settings = self.settings.loss_config
        weights = loss_settings.loss_weights
        rois = targets.rois.boxes
        is_regressed = (targets.iou > self.settings.target_config.reg_fg_thresh)[..., None]
        count = is_regressed.sum()

        def total(values: Tensor) -> Tensor:
            return values.where(is_regressed, 0).sum()

        # The other RoIs stand in for their own label and prediction, so that their terms stay finite.
        gt_boxes = targets.gt_boxes.where(is_regressed, rois)
        codes = codes.where(is_regressed, 0)
        anchors = as_anchors(rois)
        local_gt_boxes = into_frame(gt_boxes, rois)
        local_boxes = decode_boxes(codes, anchors)

        errors = smooth_l1_loss((codes - encode_boxes(local_gt_boxes, anchors)) * self.code_weights)
        terms = {"rcnn_loss_reg": weights.rcnn_reg_weight * total(errors) / count.clamp(min=1)}
        if loss_settings.corner_loss_regularization:
            corner_errors = total(corner_loss(out_of_frame(local_boxes, rois), gt_boxes)) / 8
            terms["rcnn_loss_corner"] = weights.rcnn_corner_weight * corner_errors / count.clamp(min=1)
        if weights.rcnn_overlap_weight:
            overlap_errors = total(overlap_loss(local_boxes, local_gt_boxes))
            terms["rcnn_loss_overlap"] = weights.rcnn_overlap_weight * overlap_errors / (count + 1)
        return terms
