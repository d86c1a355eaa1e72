"""From scored boxes to detections, for a whole batch at once.

Until the very end every frame has the same number of rows, and a mask says which of them count. So only the last step
needs a host read, which also brings the news of any NaN.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypedDict, cast

import torch
from torch import Tensor

from pcdet.models.postprocess.box_fusion import fuse
from pcdet.models.postprocess.settings import BoxFusionSettings, NmsSettings, PostProcessingSettings
from pcdet.ops import boxes_iou_bev
from pcdet.ops.boxes import nms_mask
from pcdet.ops.transfers import download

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


class Selected(Candidates):
    """Candidates that have been through their head's own threshold and NMS. All that are not ruled out become RoIs."""

    __slots__ = ()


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


class Choice(NamedTuple):
    """Some of the boxes in each of G groups, best first.

    Attributes:
        rows: `[G, K]` int64: their rows in the group.
        is_chosen: `[G, K]` bool. Where it is false, the row is a mere stand-in.
    """

    rows: Tensor
    is_chosen: Tensor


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
    if settings.box_fusion:
        return _select_by_fusion(candidates, settings, settings.box_fusion)
    return _select_by_nms(candidates, settings)


def suppress(boxes: Tensor, logits: Tensor, wanted: Tensor, nms: NmsSettings) -> Choice:
    """Run NMS in each of G groups of boxes.

    Args:
        boxes: `[G, N, 7 or more]`.
        logits: `[G, N]`, by which the boxes are ranked.
        wanted: `[G, N]` bool, the boxes that take part.
        nms: The overlap that suppresses, and the most boxes before and after.

    Returns:
        The boxes that are left.
    """
    best = _best_rows(logits, wanted & boxes.isfinite().all(2), nms.nms_pre_maxsize)
    return best._replace(is_chosen=_survivors(take(boxes, best.rows), best.is_chosen, nms))


def split_by_frame(fields: Mapping[str, Tensor], is_kept: Tensor, has_nan: Tensor) -> list[dict[str, Tensor]]:
    """Drop the rows that do not count, with one host read.

    Args:
        fields: Each is `[B, K, ...]`.
        is_kept: `[B, K]` bool.
        has_nan: A bool scalar: whether any score was NaN.

    Returns:
        For each frame, the kept rows of each field, in their order.

    Raises:
        FloatingPointError: If `has_nan`.
    """
    if torch.compiler.is_exporting():  # a graph cannot raise, so it gives all its rows, as NaN
        fields = {name: _nan_if(has_nan, values) for name, values in fields.items()}
        return [
            {name: values[frame][kept] for name, values in fields.items()}
            for frame, kept in enumerate(is_kept | has_nan)
        ]
    *counts, nan_flag = torch.cat([is_kept.sum(1), has_nan[None]]).tolist()
    _refuse_nan(nan_flag)
    rows = (~is_kept).flatten().to(torch.uint8).argsort(stable=True)[: sum(counts)]
    pieces = {name: values.flatten(0, 1)[rows].split(counts) for name, values in fields.items()}
    return [{name: frames[frame] for name, frames in pieces.items()} for frame in range(len(counts))]


def take(values: Tensor, rows: Tensor) -> Tensor:
    """Pick rows in each frame: `values`, `[B, N, ...]`, at `rows`, `[B, R]`."""
    frames = torch.arange(len(rows), device=rows.device)
    return values[frames[:, None], rows]


def _select_by_nms(candidates: Candidates, settings: PostProcessingSettings) -> list[Detections]:
    nms = settings.needed_nms()
    boxes, logits = _worth_ranking(candidates, settings)
    if nms.multi_classes_nms:
        rankings = logits.mT  # each class of each frame is a group
    else:
        rankings = logits.amax(2)[:, None]
    frames, groups, _ = rankings.shape

    wanted = (rankings.sigmoid() >= settings.score_thresh) & boxes.isfinite().all(2)[:, None]
    best = _best_rows(rankings.flatten(0, 1), wanted.flatten(0, 1), nms.nms_pre_maxsize)
    places = best.rows.shape[1]
    rows = best.rows.reshape(frames, groups * places)
    best_boxes = take(boxes, rows)
    is_kept = _survivors(best_boxes.unflatten(1, (groups, places)).flatten(0, 1), best.is_chosen, nms)

    best_logits = take(logits, rows)
    if nms.multi_classes_nms:
        classes = torch.arange(groups, device=rows.device)[None, :, None].expand(frames, -1, places).flatten(1)
    else:
        classes = best_logits.argmax(2)
    scores = _reported_scores(best_logits.gather(2, classes[..., None])[..., 0], settings)
    fields = {"pred_boxes": best_boxes, "pred_scores": scores, "pred_labels": classes + 1}
    return cast(list[Detections], split_by_frame(fields, is_kept.view_as(rows), candidates.logits.isnan().any()))


def _select_by_fusion(
    candidates: Candidates, settings: PostProcessingSettings, fusion: BoxFusionSettings
) -> list[Detections]:
    """A fused box has the score and the class of its cluster's best box. The host finds the clusters."""
    boxes, logits = _worth_ranking(candidates, settings)
    best_logits, classes = logits.max(2)
    confident = (best_logits.sigmoid() > settings.score_thresh) & boxes.isfinite().all(2)
    best = _best_rows(best_logits, confident, _MOST_FUSED)
    boxes = take(boxes, best.rows)
    scores = _reported_scores(take(best_logits, best.rows), settings)
    labels = take(classes, best.rows) + 1

    ious = [boxes_iou_bev(frame_boxes, frame_boxes) for frame_boxes in boxes]
    has_nan, counts, *ious = download([candidates.logits.isnan().any(), best.is_chosen.sum(1), *ious])
    _refuse_nan(bool(has_nan))

    detections: list[Detections] = []
    for frame, count in enumerate(counts.tolist()):
        leaders, fused = fuse(boxes[frame, :count], ious[frame][:count, :count], fusion)
        detections.append(
            {"pred_boxes": fused, "pred_scores": scores[frame, leaders], "pred_labels": labels[frame, leaders]}
        )
    return detections


def _worth_ranking(candidates: Candidates, settings: PostProcessingSettings) -> Candidates:
    """Spares a CPU the sorting of the many candidates that pass the threshold in no frame."""
    if not candidates.logits.is_cpu or torch.compiler.is_exporting():
        return candidates
    passes = (candidates.logits.amax(2).sigmoid() >= settings.score_thresh).any(0)
    [rows] = passes.nonzero(as_tuple=True)
    return Candidates(candidates.boxes[:, rows], candidates.logits[:, rows])


def _best_rows(logits: Tensor, wanted: Tensor, most: int) -> Choice:
    """The `most` best of the `wanted` rows of `logits: [G, N]`, without ruled-out classes. Ties keep their order."""
    ranking = logits.where(wanted, -torch.inf)
    best_logits, rows = ranking.sort(dim=1, descending=True, stable=True)
    return Choice(rows[:, :most], best_logits[:, :most] > -torch.inf)


def _survivors(boxes: Tensor, is_box: Tensor, nms: NmsSettings) -> Tensor:
    """`[G, K]` bool: what NMS keeps of `boxes: [G, K, 7 or more]`, which are sorted, with the padding last."""
    survives = nms_mask(boxes, is_box.sum(1), nms.nms_thresh)
    return survives & (survives.cumsum(1) <= nms.nms_post_maxsize)


def _reported_scores(logits: Tensor, settings: PostProcessingSettings) -> Tensor:
    if settings.output_raw_score:
        return logits
    return logits.sigmoid()


def _nan_if(has_nan: Tensor, values: Tensor) -> Tensor:
    if values.is_floating_point():
        return values.masked_fill(has_nan, torch.nan)
    return values


def _refuse_nan(has_nan: bool) -> None:
    """A NaN passes no threshold, so the frame would merely seem empty."""
    if has_nan:
        raise FloatingPointError("the model's scores are NaN")
