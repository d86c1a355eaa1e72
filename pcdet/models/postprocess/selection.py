"""From scored boxes to a frame's detections."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, TypedDict

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from pcdet.config.settings import Settings
from pcdet.errors import ConfigError
from pcdet.models.postprocess.box_fusion import BoxFusion, fuse
from pcdet.ops import boxes_iou_3d
from pcdet.ops.boxes import nms_mask

Fraction = Annotated[float, Field(ge=0, le=1)]
_MOST_FUSED = 1024  # boxes in a frame


class Nms(Settings):
    multi_classes_nms: bool = False
    nms_type: Literal["nms_gpu"] = "nms_gpu"  # OpenPCDet's name for rotated NMS; it runs on any device
    nms_thresh: Fraction
    nms_pre_maxsize: PositiveInt = 4096
    nms_post_maxsize: PositiveInt = 500


class PostProcessing(Settings):
    inert_keys = ("MULTI_CLASSES_NMS",)  # it is read in NMS_CONFIG only, in OpenPCDet too

    recall_thresh_list: tuple[Fraction, ...] = (0.3, 0.5, 0.7)
    score_thresh: Fraction = 0.1
    output_raw_score: bool = False
    eval_metric: Literal["kitti", "nuscenes", "lyft", "lidar"] = "kitti"  # all but lidar mean the data set's own
    nms_config: Nms | None = None  # not for a head that selects its own detections
    box_fusion: BoxFusion | None = None  # instead of NMS

    def needed_nms(self) -> Nms:
        if self.nms_config is None:
            raise ConfigError("MODEL.POST_PROCESSING.NMS_CONFIG is missing", fix="add it, with an NMS_THRESH")
        return self.nms_config


class Candidates(NamedTuple):
    boxes: Tensor  # [B, N, 7 or 9]
    logits: Tensor  # [B, N, classes]


class Detections(TypedDict):
    pred_boxes: Tensor  # [N, 7], or [N, 9] with velocities
    pred_scores: Tensor  # [N]
    pred_labels: Tensor  # [N] int64, counted from 1


def refuse_nan(logits: Tensor) -> Tensor:
    if logits.isnan().any():  # it would pass for a frame with nothing in it
        raise FloatingPointError("the model's scores are NaN")
    return logits


def select_detections(candidates: Candidates, settings: PostProcessing) -> list[Detections]:
    frames = zip(candidates.boxes, refuse_nan(candidates.logits), strict=True)
    return [_select_in_frame(boxes, logits, settings) for boxes, logits in frames]


def _select_in_frame(boxes: Tensor, logits: Tensor, settings: PostProcessing) -> Detections:
    if settings.box_fusion:
        best, classes = logits.max(1)
        rows = _best_rows(boxes, best, best.sigmoid() > settings.score_thresh, _MOST_FUSED)
        leaders, fused = fuse(boxes[rows], settings.box_fusion)
        scores = best if settings.output_raw_score else best.sigmoid()
        return {"pred_boxes": fused, "pred_scores": scores[rows[leaders]], "pred_labels": classes[rows[leaders]] + 1}
    nms = settings.needed_nms()
    contests = logits.unbind(1) if nms.multi_classes_nms else [logits.amax(1)]
    kept = [suppress(boxes, own, own.sigmoid() >= settings.score_thresh, nms) for own in contests]
    rows = torch.cat(kept)
    if nms.multi_classes_nms:
        classes = torch.cat([torch.full_like(own, column) for column, own in enumerate(kept)])
    else:
        classes = logits[rows].argmax(1)
    scores = logits[rows, classes] if settings.output_raw_score else logits[rows, classes].sigmoid()
    return {"pred_boxes": boxes[rows], "pred_scores": scores, "pred_labels": classes + 1}


def suppress(boxes: Tensor, logits: Tensor, wanted: Tensor, nms: Nms) -> Tensor:
    """The rows that are left of the `wanted` ones, best first."""
    rows = _best_rows(boxes, logits, wanted, nms.nms_pre_maxsize)
    return rows[nms_mask(boxes[rows], nms.nms_thresh)][: nms.nms_post_maxsize]


def _best_rows(boxes: Tensor, logits: Tensor, wanted: Tensor, most: int) -> Tensor:
    rows = (wanted & (logits > -torch.inf)).nonzero()[:, 0]
    rows = rows[boxes[rows].isfinite().all(1)]
    return rows[logits[rows].argsort(descending=True, stable=True)[:most]]


def count_recalled(
    boxes: Sequence[Tensor], gt_boxes: Sequence[Tensor], settings: PostProcessing, stage: str = "rcnn"
) -> dict[str, int]:
    """How many labels there are, and how many a detection of any class overlaps by more than each 3D IoU.

    `gt_boxes` has `[M, 7 or more]` for each frame, and may be padded with rows of zeros.
    """
    ious = [boxes_iou_3d(labels, found) for labels, found in zip(gt_boxes, boxes, strict=True)]
    best = torch.cat([torch.nn.functional.pad(iou, (0, 1)).amax(1) for iou in ious])
    counts = {"gt": (torch.cat(list(gt_boxes))[:, 3] > 0).sum()}
    counts |= {f"{stage}_{threshold}": (best > threshold).sum() for threshold in settings.recall_thresh_list}
    return dict(zip(counts, torch.stack(list(counts.values())).tolist(), strict=True))
