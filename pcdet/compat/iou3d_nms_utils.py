"""OpenPCDet's overlap and suppression functions. Whatever their names say, they run on the device of their arguments.

A box is a row of x, y, z (its centre), dx, dy, dz (its size, in metres) and the heading (in radians).
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcdet import ops
from pcdet.structures.geometry import Array


def boxes_iou_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Intersection over union of rotated boxes in the bird's-eye view.

    Args:
        boxes_a: `[N, 7]`.
        boxes_b: `[M, 7]`.

    Returns:
        `[N, M]`.
    """
    return ops.boxes_iou_bev(boxes_a, boxes_b)


def boxes_bev_iou_cpu(boxes_a: Tensor | Array, boxes_b: Tensor | Array) -> Tensor | Array:
    """`boxes_iou_bev` for arrays as well as tensors.

    Args:
        boxes_a: `[N, 7]`.
        boxes_b: `[M, 7]`.

    Returns:
        `[N, M]` float32. It is an array if `boxes_b` is one.
    """
    iou = ops.boxes_iou_bev(torch.as_tensor(boxes_a), torch.as_tensor(boxes_b)).float()
    if isinstance(boxes_b, np.ndarray):
        return iou.numpy()
    return iou


def boxes_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Intersection over union of the boxes' volumes.

    Args:
        boxes_a: `[N, 7]`.
        boxes_b: `[M, 7]`.

    Returns:
        `[N, M]`.
    """
    return ops.boxes_iou_3d(boxes_a, boxes_b)


def boxes_aligned_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Intersection over union of the volumes, row by row.

    Args:
        boxes_a: `[N, 7]`.
        boxes_b: `[N, 7]`.

    Returns:
        `[N, 1]`.
    """
    return ops.boxes_iou_3d(boxes_a, boxes_b, aligned=True)[:, None]


def nms_gpu(
    boxes: Tensor, scores: Tensor, thresh: float, pre_maxsize: int | None = None, **_: Any
) -> tuple[Tensor, None]:
    """Greedy non-maximum suppression of rotated boxes in the bird's-eye view.

    Args:
        boxes: `[N, 7]`.
        scores: `[N]`.
        thresh: A box is dropped when its IoU with a better box that was kept is above this.
        pre_maxsize: Consider only so many of the best boxes. By default, all.
        **_: Ignored, so that a whole `NMS_CONFIG` can be passed.

    Returns:
        The int64 indices of the kept boxes, best first, and None.
    """
    best = scores.argsort(descending=True, stable=True)[:pre_maxsize]
    kept = ops.nms_bev(boxes[best], scores[best], thresh)
    return best[kept], None


def nms_normal_gpu(boxes: Tensor, scores: Tensor, thresh: float, **_: Any) -> tuple[Tensor, None]:
    """`nms_gpu` as if every heading were 0.

    Args:
        boxes: `[N, 7]`.
        scores: `[N]`.
        thresh: A box is dropped when its IoU with a better box that was kept is above this.
        **_: Ignored, so that a whole `NMS_CONFIG` can be passed.

    Returns:
        The int64 indices of the kept boxes, best first, and None.
    """
    axis_aligned = torch.nn.functional.pad(boxes[:, :6], (0, 1))
    return ops.nms_bev(axis_aligned, scores, thresh), None
