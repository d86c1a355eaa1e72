"""Regions of interest (RoIs): the first stage's best boxes, and a sample of them to learn from."""

from typing import Literal, NamedTuple

import torch
from pydantic import Field, model_validator
from torch import Tensor

from pcdet.config.settings import Settings
from pcdet.models.postprocess.selection import Candidates, Fraction, Nms, refuse_nan
from pcdet.ops import boxes_iou_3d
from pcdet.ops.boxes import nms_mask


class ProposalNms(Nms):
    inert_keys = ("USE_FAST_NMS", "SCORE_THRESH")  # OpenPCDet does not read them either

    multi_classes_nms: Literal[False] = False


class Sampling(Settings):
    box_coder: Literal["ResidualCoder"] = "ResidualCoder"
    cls_score_type: Literal["roi_iou"] = "roi_iou"
    roi_per_image: int = Field(default=128, ge=2)
    fg_ratio: Fraction = 0.5
    sample_roi_by_each_class: bool = True
    reg_fg_thresh: Fraction = 0.55
    cls_fg_thresh: Fraction = 0.75
    cls_bg_thresh: Fraction = 0.25
    cls_bg_thresh_lo: Fraction = 0.1
    hard_bg_ratio: Fraction = 0.8

    @model_validator(mode="after")
    def _ordered(self) -> "Sampling":
        if self.cls_bg_thresh >= self.cls_fg_thresh:
            raise ValueError("CLS_BG_THRESH must be below CLS_FG_THRESH")
        return self


class Rois(NamedTuple):
    boxes: Tensor  # [B, R, 7], padded with zeros
    labels: Tensor  # [B, R] int64, from 1; 0 for padding


class RoITargets(NamedTuple):
    rois: Rois
    iou: Tensor  # [B, R]
    truth: Tensor  # [B, R, 7]: the label that each overlaps most


@torch.no_grad()
def propose(candidates: Candidates, nms: ProposalNms, check: bool) -> Rois:
    """In evaluation, NaN scores must not pass for an empty frame: `check` raises on them."""
    logits, classes = (refuse_nan(candidates.logits) if check else candidates.logits).max(2)
    usable = candidates.boxes.isfinite().all(2) & logits.isfinite()
    logits, rows = logits.where(usable, -torch.inf).topk(min(nms.nms_pre_maxsize, logits.shape[1]))
    boxes = take(candidates.boxes[..., :7], rows).where(logits.isfinite()[..., None], 0)
    kept = torch.stack([nms_mask(own, nms.nms_thresh) for own in boxes]) & logits.isfinite()
    order = (~kept).to(torch.uint8).argsort(stable=True)[:, : nms.nms_post_maxsize]
    labels = (take(classes, rows) + 1) * kept
    return Rois(take(boxes * kept[..., None], order), take(labels, order))


def take(values: Tensor, rows: Tensor) -> Tensor:
    """`values: [B, N, ...]` at `rows: [B, R]`."""
    return values[torch.arange(len(rows), device=rows.device)[:, None], rows]


def match(rois: Rois, gt_boxes: Tensor, settings: Sampling) -> RoITargets:
    """`gt_boxes: [B, M, 8]`, with M at least 1."""
    iou = torch.stack([boxes_iou_3d(*frame) for frame in zip(rois.boxes, gt_boxes, strict=True)])
    if settings.sample_roi_by_each_class:
        iou = iou.where(rois.labels[..., None] == gt_boxes[:, None, :, -1], -1)
    best, rows = iou.max(2)
    return RoITargets(rois, best.clamp(min=0), take(gt_boxes[..., :7], rows))


def sample(matched: RoITargets, settings: Sampling) -> RoITargets:
    """Foreground without replacement, then hard and easy background with it. An absent kind leaves its places."""
    iou, count = matched.iou, settings.roi_per_image
    is_foreground = iou >= min(settings.reg_fg_thresh, settings.cls_fg_thresh)
    kind = torch.where(iou < settings.cls_bg_thresh_lo, 2, 1) * ~is_foreground
    order = (kind + torch.rand(iou.shape, device=iou.device) / 2).argsort()  # by kind, and shuffled within each
    front, hard, easy = ((kind == number).sum(1, keepdim=True) for number in range(3))

    front_places = front.clamp(max=round(settings.fg_ratio * count)).where(hard + easy > 0, count)
    hard_places = ((count - front_places) * settings.hard_bg_ratio).long().minimum(hard).where(easy > 0, count)
    place, chance = torch.arange(count, device=iou.device), torch.rand(len(iou), count, device=iou.device)

    def any_of(size: Tensor) -> Tensor:
        return (chance * size).long().minimum(size - 1)

    background = front + any_of(hard).where(place < front_places + hard_places, hard + any_of(easy))
    rows = take(order, place.where(hard + easy > 0, any_of(front)).where(place < front_places, background))
    return RoITargets(Rois(*(take(own, rows) for own in matched.rois)), take(iou, rows), take(matched.truth, rows))
