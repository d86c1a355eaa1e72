"""Whatever their names say, these run on the device of their arguments."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcdet.ops import boxes_iou_3d, nms_bev
from pcdet.ops import boxes_iou_bev as _iou_bev


def boxes_iou_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    return _iou_bev(boxes_a, boxes_b)


def boxes_bev_iou_cpu(boxes_a: Any, boxes_b: Any) -> Any:
    """An array for arrays."""
    iou = _iou_bev(torch.as_tensor(boxes_a), torch.as_tensor(boxes_b)).float()
    return iou.numpy() if isinstance(boxes_b, np.ndarray) else iou


def boxes_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    return boxes_iou_3d(boxes_a, boxes_b)


def boxes_aligned_iou3d_gpu(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """`[N, 1]`."""
    return boxes_iou_3d(boxes_a, boxes_b, aligned=True)[:, None]


def nms_gpu(
    boxes: Tensor, scores: Tensor, thresh: float, pre_maxsize: int | None = None, **_: Any
) -> tuple[Tensor, None]:
    best = scores.argsort(descending=True, stable=True)[:pre_maxsize]
    return best[nms_bev(boxes[best], scores[best], thresh)], None


def nms_normal_gpu(boxes: Tensor, scores: Tensor, thresh: float, **_: Any) -> tuple[Tensor, None]:
    """As if every heading were 0."""
    return nms_bev(torch.nn.functional.pad(boxes[:, :6], (0, 1)), scores, thresh), None
