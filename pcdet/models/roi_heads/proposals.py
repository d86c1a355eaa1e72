"""Regions of interest (RoIs): the first stage's best boxes, and a sample of them to learn from.

Every frame has the same number of RoIs, padded if need be, so that nothing here waits for the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pcdet.models.postprocess.selection import Candidates, Selected, take
from pcdet.models.roi_heads.settings import ProposalNmsSettings, RoISamplingSettings
from pcdet.ops import boxes_iou_3d
from pcdet.ops.boxes import nms_mask

# The kinds of RoI, in the order in which a sample lists them.
_FOREGROUND = 0
_HARD_BACKGROUND = 1
_EASY_BACKGROUND = 2
_PADDING = 3


class Rois(NamedTuple):
    """R RoIs for each of B frames.

    Attributes:
        boxes: `[B, R, 7]`, in the LiDAR frame, padded with zeros.
        labels: `[B, R]` int64, the class counted from 1, and 0 for padding.
    """

    boxes: Tensor
    labels: Tensor


class RoITargets(NamedTuple):
    """RoIs, each with the label that it overlaps most.

    Attributes:
        rois: The RoIs.
        iou: `[B, R]`, the 3D IoU with that label.
        gt_boxes: `[B, R, 7]`, that label's box.
    """

    rois: Rois
    iou: Tensor
    gt_boxes: Tensor


@torch.no_grad()
def propose(candidates: Candidates, nms: ProposalNmsSettings) -> Rois:
    """Keep the best candidates that survive NMS, best first and then padding. Boxes that are not finite are dropped.

    Args:
        candidates: The first stage's boxes.
        nms: The NMS.

    Returns:
        At most NMS_POST_MAXSIZE RoIs for each frame.
    """
    logits, classes = candidates.logits.max(2)
    is_usable = candidates.boxes.isfinite().all(2) & logits.isfinite()
    count = min(nms.nms_pre_maxsize, logits.shape[1])
    logits, rows = logits.where(is_usable, -torch.inf).topk(count)

    is_box = logits.isfinite()
    boxes = take(candidates.boxes[..., :7], rows).where(is_box[..., None], 0)
    survives = nms_mask(boxes, is_box.sum(1), nms.nms_thresh)
    return _kept_first(boxes, take(classes, rows), survives, nms.nms_post_maxsize)


@torch.no_grad()
def as_rois(selected: Selected) -> Rois:
    """All boxes that are not ruled out, in their order, and then padding. There is at least one place."""
    boxes = functional.pad(selected.boxes[..., :7], (0, 0, 0, 1))
    logits, classes = functional.pad(selected.logits, (0, 0, 0, 1), value=-torch.inf).max(2)
    is_kept = boxes.isfinite().all(2) & logits.isfinite()
    places = max(1, selected.boxes.shape[1])
    if is_kept.is_cpu:  # on any other device, counting them would be a host read
        places = max(1, int(is_kept.sum(1).max()))
    return _kept_first(boxes, classes, is_kept, places)


def _kept_first(boxes: Tensor, classes: Tensor, is_kept: Tensor, places: int) -> Rois:
    """The first `places` of each frame's kept `boxes: [B, N, 7]`, whose `classes` count from 0."""
    rows = (~is_kept).to(torch.uint8).argsort(stable=True)[:, :places]
    return Rois(take(boxes.where(is_kept[..., None], 0), rows), take((classes + 1) * is_kept, rows))


def match(rois: Rois, gt_boxes: Tensor, settings: RoISamplingSettings) -> RoITargets:
    """Find the label that each RoI overlaps most. `gt_boxes` is `[B, M, 8]`, with M at least 1."""
    iou = torch.stack([boxes_iou_3d(boxes, labelled) for boxes, labelled in zip(rois.boxes, gt_boxes, strict=True)])
    if settings.sample_roi_by_each_class:
        same_class = rois.labels[..., None] == gt_boxes[:, None, :, -1]
        iou = iou.where(same_class, -1)
    best_iou, rows = iou.max(2)
    return RoITargets(rois, best_iou.clamp(min=0), take(gt_boxes[..., :7], rows))


def sample(targets: RoITargets, settings: RoISamplingSettings) -> RoITargets:
    """Draw ROI_PER_IMAGE RoIs from each frame, since most proposals are easy background and would teach little.

    Foreground is drawn without replacement, and then hard and easy background with it. A kind that a frame lacks leaves
    its places to the others. Padding is drawn only in a frame that has nothing else.
    """
    iou = targets.iou
    is_foreground = iou >= min(settings.reg_fg_thresh, settings.cls_fg_thresh)
    kinds = torch.where(iou < settings.cls_bg_thresh_lo, _EASY_BACKGROUND, _HARD_BACKGROUND)
    kinds = kinds.masked_fill(is_foreground, _FOREGROUND)
    is_padding = targets.rois.labels == 0
    kinds = kinds.masked_fill(is_padding & ~is_padding.all(1, keepdim=True), _PADDING)
    by_kind = (kinds + torch.rand(iou.shape, device=iou.device) / 2).argsort()  # and shuffled within each kind
    rows = take(by_kind, _draw_positions(kinds, settings))
    rois = Rois(take(targets.rois.boxes, rows), take(targets.rois.labels, rows))
    return RoITargets(rois, take(iou, rows), take(targets.gt_boxes, rows))


def _draw_positions(kinds: Tensor, settings: RoISamplingSettings) -> Tensor:
    """For each place in the sample, a position among the frame's RoIs once they are sorted by kind: `[B, places]`."""
    # How many RoIs of each kind there are, and how many places each kind gets: all `[B, 1]`.
    foreground = (kinds == _FOREGROUND).sum(1, keepdim=True)
    hard = (kinds == _HARD_BACKGROUND).sum(1, keepdim=True)
    easy = (kinds == _EASY_BACKGROUND).sum(1, keepdim=True)
    has_background = hard + easy > 0
    places = settings.roi_per_image
    foreground_places = foreground.clamp(max=round(settings.fg_ratio * places)).where(has_background, places)
    hard_places = ((places - foreground_places) * settings.hard_bg_ratio).long().minimum(hard)
    hard_places = hard_places.where(easy > 0, places)

    place = torch.arange(places, device=kinds.device)
    chance = torch.rand(len(kinds), places, device=kinds.device)

    def any_of(count: Tensor) -> Tensor:
        return (chance * count).long().minimum(count - 1)

    # Foreground is shuffled already, so it is taken in turn. Only if it must fill every place is it drawn.
    foreground_position = torch.where(has_background, place, any_of(foreground))
    hard_position = foreground + any_of(hard)
    easy_position = foreground + hard + any_of(easy)
    background_position = torch.where(place < foreground_places + hard_places, hard_position, easy_position)
    return torch.where(place < foreground_places, foreground_position, background_position)
