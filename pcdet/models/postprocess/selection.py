"""From scored boxes to a frame's detections."""

from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from pcdet.models.postprocess.box_fusion import fuse
from pcdet.models.postprocess.settings import BoxFusionSettings, NmsSettings, PostProcessingSettings
from pcdet.ops.boxes import nms_mask

_MOST_FUSED = 1024  # boxes in a frame


class Candidates(NamedTuple):
    """Every box that a head predicts for B frames, before any is dropped.

    Attributes:
        boxes: `[B, N, 7]` rows of x, y, z, dx, dy, dz and heading in the LiDAR frame, in metres and radians, or
            `[B, N, 9]` with velocities in metres per second.
        logits: `[B, N, classes]`, before the sigmoid. Minus infinity rules a class out for that box.
    """

    boxes: Tensor
    logits: Tensor


class Detections(TypedDict):
    """The boxes that a detector reports for one frame, under OpenPCDet's keys. A head's branches may add keys.

    Attributes:
        pred_boxes: `[N, 7]` rows of x, y, z, dx, dy, dz and heading in the LiDAR frame, in metres and radians, or
            `[N, 9]` with velocities in metres per second.
        pred_scores: `[N]` confidences.
        pred_labels: `[N]` int64 classes, counted from 1 in the order of `CLASS_NAMES`.
    """

    pred_boxes: Tensor
    pred_scores: Tensor
    pred_labels: Tensor


def refuse_nan(logits: Tensor) -> Tensor:
    """Return the logits, unless one is NaN. That passes no threshold, so the frame would merely seem empty."""
    if logits.isnan().any():
        raise FloatingPointError("the model's scores are NaN")
    return logits


def select_detections(candidates: Candidates, settings: PostProcessingSettings) -> list[Detections]:
    """Drop the candidates with low scores, and resolve the overlaps among the rest by NMS or box fusion.

    Args:
        candidates: The boxes and logits of B frames.
        settings: The `MODEL.POST_PROCESSING` block.

    Returns:
        The detections of each frame.

    Raises:
        FloatingPointError: If a logit is NaN.
    """
    refuse_nan(candidates.logits)
    detections = []
    for boxes, logits in zip(candidates.boxes, candidates.logits, strict=True):
        if settings.box_fusion:
            detections.append(_select_by_fusion(boxes, logits, settings, settings.box_fusion))
        else:
            detections.append(_select_by_nms(boxes, logits, settings))
    return detections


def suppress(boxes: Tensor, logits: Tensor, wanted: Tensor, nms: NmsSettings) -> Tensor:
    """Run NMS on some of a frame's boxes.

    Args:
        boxes: `[N, 7 or more]`.
        logits: `[N]`, by which the boxes are ranked.
        wanted: `[N]` bool, the boxes that take part.
        nms: The overlap that suppresses, and the most boxes before and after.

    Returns:
        The rows that are left, best first.
    """
    rows = _best_rows(boxes, logits, wanted, nms.nms_pre_maxsize)
    survivors = rows[nms_mask(boxes[rows], nms.nms_thresh)]
    return survivors[: nms.nms_post_maxsize]


def _select_by_nms(boxes: Tensor, logits: Tensor, settings: PostProcessingSettings) -> Detections:
    """One frame's detections, from `boxes: [N, 7 or 9]` and `logits: [N, classes]`."""
    nms = settings.needed_nms()

    def surviving_rows(ranking: Tensor) -> Tensor:
        return suppress(boxes, ranking, ranking.sigmoid() >= settings.score_thresh, nms)

    if nms.multi_classes_nms:
        rows_by_class = [surviving_rows(class_logits) for class_logits in logits.unbind(1)]
        rows = torch.cat(rows_by_class)
        classes = torch.cat([torch.full_like(kept, index) for index, kept in enumerate(rows_by_class)])
    else:
        rows = surviving_rows(logits.amax(1))
        classes = logits[rows].argmax(1)
    scores = _reported_scores(logits[rows, classes], settings)
    return {"pred_boxes": boxes[rows], "pred_scores": scores, "pred_labels": classes + 1}


def _select_by_fusion(
    boxes: Tensor, logits: Tensor, settings: PostProcessingSettings, fusion: BoxFusionSettings
) -> Detections:
    """As `_select_by_nms`. A fused box has the score and the class of its cluster's best box."""
    best_logits, classes = logits.max(1)
    confident = best_logits.sigmoid() > settings.score_thresh
    rows = _best_rows(boxes, best_logits, confident, _MOST_FUSED)
    leaders, fused = fuse(boxes[rows], fusion)
    leader_rows = rows[leaders]
    scores = _reported_scores(best_logits, settings)
    return {"pred_boxes": fused, "pred_scores": scores[leader_rows], "pred_labels": classes[leader_rows] + 1}


def _reported_scores(logits: Tensor, settings: PostProcessingSettings) -> Tensor:
    if settings.output_raw_score:
        return logits
    return logits.sigmoid()


def _best_rows(boxes: Tensor, logits: Tensor, wanted: Tensor, most: int) -> Tensor:
    """The `most` best of the `wanted` rows, best first, without ruled-out classes and boxes that are not finite."""
    rows = (wanted & (logits > -torch.inf)).nonzero()[:, 0]
    rows = rows[boxes[rows].isfinite().all(1)]
    best_first = logits[rows].argsort(descending=True, stable=True)
    return rows[best_first[:most]]
