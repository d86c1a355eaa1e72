"""Anchor matching, from the IoU of every label with every anchor. `pcdet.ops.anchors` explains the spans."""

import torch
from torch import Tensor

BACKGROUND = 0
IGNORED = -1
LEAST_UNION = 1e-6  # square metres


def match_anchors(
    x_spans: Tensor, y_spans: Tensor, bounds: Tensor, classes: Tensor, label: int, matched: float, unmatched: float
) -> tuple[Tensor, Tensor]:
    """What each anchor should learn.

    Args:
        x_spans: `[X, K, 2]`: the anchors' lowest and highest x, in metres.
        y_spans: `[Y, K, 2]`: their lowest and highest y.
        bounds: `[B, M, 4]`, finite and with M at least 1: the labels' lowest x and y, then their highest.
        classes: `[B, M]` int64: the labels' classes.
        label: The anchors' class. Labels of other classes are not looked at.
        matched: An anchor is positive from this IoU on. So are a label's best anchors, if they overlap it at all.
        unmatched: Any other anchor is background below this IoU.

    Returns:
        Each anchor's `label`, `BACKGROUND` or `IGNORED`, and the first of the labels that overlap it most. Both are
        int64 `[B, Y, X, K]`.
    """
    is_of_class = classes == label
    gt_rows = torch.arange(classes.shape[1], device=classes.device)
    if classes.is_cpu:  # on any other device, counting them would be a host read
        gt_rows = gt_rows[is_of_class.any(0) | (gt_rows == 0)]  # a maximum needs at least one
    iou = _iou(x_spans, y_spans, bounds[:, gt_rows], is_of_class[:, gt_rows])

    best_iou, best_rows = iou.max(dim=1)
    best_for_label = iou.amax(dim=(2, 3, 4), keepdim=True)
    is_claimed = (iou == best_for_label.where(best_for_label > 0, -1)).any(1)
    is_positive = is_claimed | (best_iou >= matched)

    labels = torch.where(best_iou < unmatched, BACKGROUND, IGNORED)
    return labels.masked_fill(is_positive, label), gt_rows[best_rows]


def _iou(x_spans: Tensor, y_spans: Tensor, bounds: Tensor, is_of_class: Tensor) -> Tensor:
    """`[B, M, Y, X, K]`. It is 0 for labels of other classes."""
    left, right = x_spans.unbind(2)
    bottom, top = y_spans.unbind(2)
    gt_left, gt_bottom, gt_right, gt_top = bounds[:, :, None, None].unbind(4)

    width = (right.minimum(gt_right) - left.maximum(gt_left)).clamp(min=0).where(is_of_class[..., None, None], 0)
    height = (top.minimum(gt_top) - bottom.maximum(gt_bottom)).clamp(min=0)
    intersection = width[:, :, None] * height[:, :, :, None]

    # In place, because these are the largest tensors of the matching.
    areas = (right - left) * (top - bottom)[:, None]
    union = areas + ((gt_right - gt_left) * (gt_top - gt_bottom))[..., None]
    union.sub_(intersection).clamp_(min=LEAST_UNION)
    return intersection.div_(union)
