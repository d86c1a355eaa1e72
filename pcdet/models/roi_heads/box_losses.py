"""Losses on a refined box as a whole, which weigh its centre, size and heading by their effect on the box."""

import math

import torch
from torch import Tensor

from pcdet.models.roi_heads.local_frame import lattice
from pcdet.models.targets.losses import smooth_l1_loss

_HEADING_WEIGHT = 1.25


def corner_loss(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """The smooth L1 loss on the distance of each corner from the label's (Frustum PointNets; Qi et al., 2018).

    Each corner is measured to the label's or to that of the label's half turn, whichever is nearer.

    Args:
        boxes: `[..., 7]`.
        gt_boxes: `[..., 7]`, in the same frame of reference.

    Returns:
        `[..., 8]`.
    """
    turned = torch.cat([gt_boxes[..., :6], gt_boxes[..., 6:] + math.pi], dim=-1)
    distances = _corner_distances(boxes, gt_boxes)
    turned_distances = _corner_distances(boxes, turned)
    return smooth_l1_loss(distances.minimum(turned_distances), beta=1.0)


def overlap_loss(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """One minus the product of the overlaps along each axis, with terms for heading and centre (VirConv's).

    Args:
        boxes: `[..., 7]`, in their RoIs' frames, where they are nearly aligned with the axes.
        gt_boxes: `[..., 7]`, likewise.

    Returns:
        `[..., 1]`.
    """
    low, high = _bounds(boxes)
    gt_low, gt_high = _bounds(gt_boxes)
    intersection = high.minimum(gt_high) - low.maximum(gt_low)
    span = high.maximum(gt_high) - low.minimum(gt_low)
    along_x, along_y, along_z = (intersection.clamp(min=0) / span.clamp(min=1e-6)).split(1, dim=-1)
    heading_error = boxes[..., 6:] - gt_boxes[..., 6:]
    squared_distance = (boxes[..., :3] - gt_boxes[..., :3]).square().sum(-1, keepdim=True)
    overlap = along_x * along_y * along_z * (1 - heading_error.sin().abs())
    return 1 - overlap + _HEADING_WEIGHT * (1 - heading_error.cos().abs()) + squared_distance


def _corner_distances(boxes: Tensor, others: Tensor) -> Tensor:
    ends = torch.arange(2, device=boxes.device) - 0.5
    return (lattice(boxes, ends) - lattice(others, ends)).norm(dim=-1)


def _bounds(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and the highest corner, with the heading ignored."""
    low = boxes[..., :3] - boxes[..., 3:6] / 2
    high = boxes[..., :3] + boxes[..., 3:6] / 2
    return low, high
