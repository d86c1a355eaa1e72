"""Overlap, suppression and containment for rotated boxes.

A box is a row of x, y, z (its centre), dx, dy, dz (its size, in metres) and the heading (in radians, anticlockwise from
x). Further columns are ignored. Its *footprint* is the rectangle that it covers in the bird's-eye view. All of this
computes in float32 or better, under autocast too, and carries no gradient.
"""

import torch
from torch import Tensor

from pcdet.ops.declaration import Implementation, Operator
from pcdet.ops.probe import Arguments, Probe, ProbeInputs
from pcdet.ops.reference import boxes as reference

_SMALLEST_UNION = 1e-6


def boxes_iou_bev(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """Intersection over union of rotated boxes in the bird's-eye view.

    Args:
        a: `[N, 7 or more]`: x, y, z, dx, dy, dz in metres, and the heading in radians.
        b: `[M, 7 or more]`, in the same frame and on the same device.
        aligned: Compare each box of `a` only with the same row of `b`.

    Returns:
        `[N, M]`, or `[N]` if `aligned`, from 0 to 1. It is exactly 0 for boxes that are apart, empty or NaN.

    Raises:
        ValueError: if a shape is wrong.
    """
    a, b = _paired(a, b, aligned)
    intersection = INTERSECTION_AREA(*torch.broadcast_tensors(a, b))
    return _iou(intersection, a[..., 3] * a[..., 4], b[..., 3] * b[..., 4], aligned)


def boxes_iou_3d(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """Intersection over union of the volumes of upright, rotated boxes.

    Args:
        a: `[N, 7 or more]`: x, y, z of the centre and dx, dy, dz in metres, and the heading in radians.
        b: `[M, 7 or more]`, in the same frame and on the same device.
        aligned: Compare each box of `a` only with the same row of `b`.

    Returns:
        `[N, M]`, or `[N]` if `aligned`, from 0 to 1. It is exactly 0 for boxes that are apart, empty or NaN.

    Raises:
        ValueError: if a shape is wrong.
    """
    a, b = _paired(a, b, aligned)
    area = INTERSECTION_AREA(*torch.broadcast_tensors(a, b))
    top = torch.minimum(a[..., 2] + a[..., 5] / 2, b[..., 2] + b[..., 5] / 2)
    bottom = torch.maximum(a[..., 2] - a[..., 5] / 2, b[..., 2] - b[..., 5] / 2)
    intersection = area * (top - bottom).clamp(min=0)
    return _iou(intersection, a[..., 3:6].prod(-1), b[..., 3:6].prod(-1), aligned)


def nms_bev(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Greedy non-maximum suppression of rotated boxes in the bird's-eye view.

    Args:
        boxes: `[N, 7 or more]`: x, y, z, dx, dy, dz in metres, and the heading in radians.
        scores: `[N]`.
        threshold: A box is dropped when its IoU with a better box that was kept is above this.

    Returns:
        `[K]` int64 indices of the kept boxes, best first. Equal scores keep their order.

    Raises:
        ValueError: if a shape is wrong, or the threshold is negative.
    """
    if scores.shape != (len(boxes),):
        raise ValueError(f"{len(boxes)} boxes need as many scores, not shape {list(scores.shape)}")
    if threshold < 0:
        raise ValueError(f"the IoU threshold cannot be negative: {threshold}")
    order = scores.argsort(descending=True, stable=True)
    best_first = _first_columns(boxes, 7, "boxes")[order]
    [is_kept] = nms_mask(best_first[None], order.new_full((1,), len(order)), threshold)
    return order[is_kept]


def nms_mask(boxes: Tensor, counts: Tensor, threshold: float) -> Tensor:
    """`nms_bev` for G groups of boxes at once, such as frames or classes, and with no host read.

    Args:
        boxes: `[G, N, 7 or more]`, each group sorted best first.
        counts: `[G]` int64: how many of each group's rows are boxes. The rest is padding.
        threshold: As for `nms_bev`.

    Returns:
        `[G, N]` bool: the boxes that are kept. Padding never is.
    """
    footprints = _first_columns(boxes.flatten(0, 1), 7, "boxes").unflatten(0, boxes.shape[:2])
    return NMS_SORTED(footprints, counts, threshold)


def points_in_boxes(points: Tensor, boxes: Tensor, margin: float = 0.0) -> Tensor:
    """Finds which points lie in which boxes. A point on a face is inside.

    Args:
        points: `[P, 3 or more]`: x, y, z in metres.
        boxes: `[N, 7 or more]` in the same frame: x, y, z of the centre, dx, dy, dz, and the heading in radians.
        margin: Metres by which each of a box's four sides moves outwards. The top and the bottom stay.

    Returns:
        A bool mask `[N, P]`.

    Raises:
        ValueError: if a shape is wrong.
    """
    return POINTS_IN_BOXES(_first_columns(points, 3, "points"), _first_columns(boxes, 7, "boxes"), margin)


def _first_columns(values: Tensor, columns: int, name: str) -> Tensor:
    """The columns that an operator reads, in float32 or better and without a gradient."""
    if values.ndim != 2 or values.shape[1] < columns:
        raise ValueError(f"{name} must have shape [N, {columns} or more], not {list(values.shape)}")
    return values.detach()[:, :columns].to(torch.promote_types(values.dtype, torch.float32))


def _paired(a: Tensor, b: Tensor, aligned: bool) -> tuple[Tensor, Tensor]:
    """Both sets of boxes in one type, shaped to broadcast to `[N, M, 7]`, or to `[N, 1, 7]` if `aligned`."""
    a = _first_columns(a, 7, "boxes")
    b = _first_columns(b, 7, "boxes")
    if aligned and len(a) != len(b):
        raise ValueError(f"aligned boxes must be equally many, not {len(a)} and {len(b)}")
    dtype = torch.promote_types(a.dtype, b.dtype)
    a = a.to(dtype)
    b = b.to(dtype)
    if aligned:
        return a[:, None], b[:, None]
    return a[:, None], b[None]


def _iou(intersection: Tensor, size_a: Tensor, size_b: Tensor, aligned: bool) -> Tensor:
    """From areas or from volumes."""
    union = (size_a + size_b - intersection).clamp(min=_SMALLEST_UNION)
    iou = (intersection / union).clamp(0, 1).nan_to_num(0)
    if aligned:
        return iou[:, 0]
    return iou


def _probe_intersection_area(inputs: ProbeInputs) -> Arguments:
    return torch.broadcast_tensors(inputs.boxes(inputs.rows)[:, None], inputs.boxes(7))


def _probe_nms_sorted(inputs: ProbeInputs) -> Arguments:
    """A full group, an empty one, and one with padding."""
    boxes = inputs.boxes(3 * inputs.rows).view(3, inputs.rows, 7)
    return boxes, torch.tensor([inputs.rows, 0, inputs.rows // 3]), 0.2


def _probe_points_in_boxes(inputs: ProbeInputs) -> Arguments:
    points = inputs.boxes(inputs.rows)[:, :3]
    return points, inputs.boxes(11), 0.01


def _fake_intersection_area(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[:2])


def _fake_nms_sorted(boxes: Tensor, counts: Tensor, threshold: float) -> Tensor:
    return boxes.new_empty(boxes.shape[:2], dtype=torch.bool)


def _fake_points_in_boxes(points: Tensor, boxes: Tensor, margin: float) -> Tensor:
    return points.new_empty(boxes.shape[0], points.shape[0], dtype=torch.bool)


_KERNELS = {
    "cpu": Implementation("pcdet.ops.cpu.boxes", self_check=False),
    "cuda": Implementation("ops_cuda.boxes"),
}

INTERSECTION_AREA = Operator(
    reference.intersection_area, _KERNELS, Probe(_probe_intersection_area), fake=_fake_intersection_area
)
NMS_SORTED = Operator(reference.nms_sorted, _KERNELS, Probe(_probe_nms_sorted), fake=_fake_nms_sorted)
POINTS_IN_BOXES = Operator(
    reference.points_in_boxes, _KERNELS, Probe(_probe_points_in_boxes), fake=_fake_points_in_boxes
)
