"""Operators on boxes `[N, 7]`: x, y, z, dx, dy, dz, heading. Further columns are ignored.

They compute in float32 or better, under autocast too, and carry no gradient.
"""

import torch
from torch import Tensor

from pcdet.ops.backend import backend_for

_SMALLEST_UNION = 1e-6


def _checked(values: Tensor, columns: int, name: str) -> Tensor:
    if values.ndim != 2 or values.shape[1] < columns:
        raise ValueError(f"{name} must have shape [N, {columns} or more], not {list(values.shape)}")
    return values.detach()[:, :columns].to(torch.promote_types(values.dtype, torch.float32))


def _shared_footprint(a: Tensor, b: Tensor, aligned: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The shared area in square metres, and both sets of boxes, shaped to broadcast against it."""
    a, b = _checked(a, 7, "boxes"), _checked(b, 7, "boxes")
    if aligned and len(a) != len(b):
        raise ValueError(f"aligned boxes must be equally many, not {len(a)} and {len(b)}")
    dtype = torch.promote_types(a.dtype, b.dtype)
    a, b = a.to(dtype)[:, None], b.to(dtype)[:, None] if aligned else b.to(dtype)[None]
    return backend_for(a).intersection_area(*torch.broadcast_tensors(a, b)), a, b


def _over_union(shared: Tensor, size_a: Tensor, size_b: Tensor, aligned: bool) -> Tensor:
    iou = (shared / (size_a + size_b - shared).clamp(min=_SMALLEST_UNION)).clamp(0, 1).nan_to_num(0)
    return iou[:, 0] if aligned else iou


def boxes_iou_bev(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """IoU of the rotated footprints: `[N, M]`, or `[N]` row by row if `aligned`."""
    area, a, b = _shared_footprint(a, b, aligned)
    return _over_union(area, a[..., 3] * a[..., 4], b[..., 3] * b[..., 4], aligned)


def boxes_iou_3d(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """IoU of the volumes: `[N, M]`, or `[N]` row by row if `aligned`."""
    area, a, b = _shared_footprint(a, b, aligned)
    top = torch.minimum(a[..., 2] + a[..., 5] / 2, b[..., 2] + b[..., 5] / 2)
    bottom = torch.maximum(a[..., 2] - a[..., 5] / 2, b[..., 2] - b[..., 5] / 2)
    return _over_union(area * (top - bottom).clamp(min=0), a[..., 3:6].prod(-1), b[..., 3:6].prod(-1), aligned)


def nms_bev(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Indices of the boxes that survive greedy suppression, best first; equal scores keep their order.

    A box is dropped when its footprint's IoU with a kept box is above `threshold`.
    """
    if scores.shape != (len(boxes),):
        raise ValueError(f"{len(boxes)} boxes need as many scores, not shape {list(scores.shape)}")
    if threshold < 0:
        raise ValueError(f"the IoU threshold cannot be negative: {threshold}")
    order = scores.argsort(descending=True, stable=True)
    return order[nms_mask(boxes[order], threshold)]


def nms_mask(boxes: Tensor, threshold: float) -> Tensor:
    """The same for boxes that are sorted best first, as a bool mask."""
    return backend_for(boxes).nms_sorted(_checked(boxes, 7, "boxes"), threshold)


def points_in_boxes(points: Tensor, boxes: Tensor, margin: float = 0.0) -> Tensor:
    """A bool mask `[boxes, points]`. Faces count as inside; `margin` (metres) widens each side in x and y."""
    return backend_for(points).points_in_boxes(_checked(points, 3, "points"), _checked(boxes, 7, "boxes"), margin)
