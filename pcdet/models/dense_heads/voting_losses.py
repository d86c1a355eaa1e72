"""The losses of `VotingHead`'s two stages. Each is summed over the batch, and weighted."""

import torch
from torch import Tensor
from torch.nn import functional

from pcdet.models.layers.box_refiner import Refinement, residuals_to, with_residuals
from pcdet.models.postprocess.selection import take
from pcdet.models.targets import votes
from pcdet.models.targets.losses import smooth_l1_loss
from pcdet.ops import boxes_iou_3d
from pcdet.ops.transfers import constant

# A shift costs twice the IoU that a resizing does.
_CODE_WEIGHTS = (4.0, 4.0, 4.0, 2.0, 2.0, 2.0, 1.0, 1.0, 0.2, 0.2)
_RESIDUAL_WEIGHTS = (4.0, 4.0, 4.0, 2.0, 2.0, 2.0, 2.0)
_SMOOTHED_ERROR = 0.02
_USUAL_SITES = 16  # on an object
_LEAST_IOU = 0.2  # for a box to learn an object
_SCORED_IOUS = (0.25, 0.85)  # at which a refined box's score should be 0 and 1


def vote_losses(cast_votes: votes.Votes, gt_boxes: Tensor) -> dict[str, Tensor]:
    """An object with the usual number of sites counts once, and one with four times as many twice."""
    target = votes.assign(cast_votes.positions, cast_votes.frames, gt_boxes, cast_votes.cell)
    weights = target.is_on_object / (_USUAL_SITES * target.siblings).sqrt()

    wrong_logits = cast_votes.object_logits.where(~target.is_on_object, -cast_votes.object_logits)
    object_losses = wrong_logits.sigmoid() * functional.softplus(wrong_logits)  # a focal loss, with gamma 1

    target_codes = votes.encode(target.gt_boxes, cast_votes.positions, cast_votes.cell)
    errors = votes.box_errors(cast_votes.codes, target_codes, target.gt_boxes, cast_votes.cell)
    box_losses = smooth_l1_loss(errors, _SMOOTHED_ERROR) @ constant(_CODE_WEIGHTS, like=errors)

    ious = boxes_iou_3d(cast_votes.boxes(), target.gt_boxes, aligned=True)
    iou_losses = functional.binary_cross_entropy_with_logits(cast_votes.iou_logits, ious, reduction="none")
    return {
        "object_loss": 2 * (object_losses * weights.where(target.is_on_object, 1 / _USUAL_SITES)).sum(),
        "vote_loss": (box_losses * weights).sum(),
        "iou_loss": 2 * (iou_losses * weights).sum(),
    }


def refinement_losses(refinement: Refinement, boxes: Tensor, is_box: Tensor, gt_boxes: Tensor) -> dict[str, Tensor]:
    """Each of `boxes: [B, K, 7]` learns the one of `gt_boxes: [B, M, 8]` that it overlaps most, if that is enough."""
    is_object = votes.is_object(gt_boxes)
    gt_boxes = gt_boxes.where(is_object[..., None], 1)
    best_ious, rows = (_paired_ious(boxes[:, :, None], gt_boxes[:, None, :, :7]) * is_object[:, None]).max(2)
    matched = take(gt_boxes, rows)
    learns = is_box & (best_ious >= _LEAST_IOU)

    errors = refinement.residuals - residuals_to(matched[..., :7], boxes)
    box_losses = smooth_l1_loss(errors, _SMOOTHED_ERROR) @ constant(_RESIDUAL_WEIGHTS, like=errors)
    faces_back = ((matched[..., 6] - boxes[..., 6]).cos() < 0).to(errors.dtype)
    flip_losses = functional.binary_cross_entropy_with_logits(refinement.flip_logits, faces_back, reduction="none")
    class_losses = functional.cross_entropy(refinement.class_logits.mT, matched[..., 7].long() - 1, reduction="none")

    low, high = _SCORED_IOUS
    ious = _paired_ious(with_residuals(boxes, refinement.residuals), matched[..., :7]) * (best_ious > 0)
    scores = ((ious - low) / (high - low)).clamp(0, 1)
    score_losses = functional.binary_cross_entropy_with_logits(refinement.score_logits, scores, reduction="none")
    return {
        "box_loss": box_losses.where(learns, 0).sum(),
        "flip_loss": 0.3 * flip_losses.where(learns, 0).sum(),
        "class_loss": 0.7 * class_losses.where(learns, 0).sum(),
        "score_loss": 1.5 * score_losses.where(is_box, 0).sum(),
    }


def _paired_ious(first: Tensor, second: Tensor) -> Tensor:
    """The 3D IoUs `[...]` of two sets of boxes that broadcast to `[..., 7]`."""
    first, second = torch.broadcast_tensors(first, second)
    return boxes_iou_3d(first.flatten(0, -2), second.flatten(0, -2), aligned=True).view(first.shape[:-1])
