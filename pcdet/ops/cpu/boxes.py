import math

import numpy as np
import torch
from torch import Tensor

from pcdet.ops.cpu.jit import kernel
from pcdet.structures.geometry import Array

_NOISE = 4 * np.finfo(np.float64).eps


def intersection_area(a: Tensor, b: Tensor) -> Tensor:
    areas = torch.empty(a.shape[:2], dtype=a.dtype)
    _shared_areas(a.numpy(), b.numpy(), areas.numpy())
    return areas


def nms_sorted(boxes: Tensor, threshold: float) -> Tensor:
    return torch.from_numpy(_nms_sorted(boxes.double().contiguous().numpy(), float(threshold)))


def points_in_boxes(points: Tensor, boxes: Tensor, margin: float) -> Tensor:
    columns = np.ascontiguousarray(points.numpy().T)
    return torch.from_numpy(_points_in_boxes(columns, boxes.double().contiguous().numpy(), float(margin)))


@kernel
def _clamp(value: float, bound: float) -> float:
    return min(max(value, -bound), bound)


@kernel
def _mean_clamped(low: float, high: float, bound: float) -> float:
    """The mean of clamp(x) for x from `low` to `high`."""
    inner_low, inner_high = _clamp(low, bound), _clamp(high, bound)
    if high <= low:
        return inner_low
    left, right = max(min(high, -bound) - low, 0.0), max(high - max(low, bound), 0.0)
    inner = inner_high - inner_low
    return ((right - left) * bound + inner * (inner_low + inner_high) / 2) / (left + inner + right)


@kernel
def _pair_area(a: Array, b: Array) -> float:
    """In float64, by the method that `reference.boxes` explains."""
    dx, dy = np.float64(a[0]) - b[0], np.float64(a[1]) - b[1]
    reach = (a[3] + a[4] + b[3] + b[4]) / 2
    if not (dx * dx + dy * dy <= reach * reach and min(a[3], a[4], b[3], b[4]) > 0):
        return 0.0
    cos, sin = math.cos(np.float64(b[6])), math.sin(np.float64(b[6]))
    centre_x, centre_y = dx * cos + dy * sin, dy * cos - dx * sin
    cos, sin = math.cos(np.float64(a[6]) - b[6]), math.sin(np.float64(a[6]) - b[6])
    half_x, half_y, along, across = b[3] / 2, b[4] / 2, a[3] / 2, a[4] / 2

    area = travelled = 0.0
    x0, y0 = centre_x + along * cos + across * sin, centre_y + along * sin - across * cos
    for u, v in ((along, across), (-along, across), (-along, -across), (along, -across)):
        x1, y1 = centre_x + u * cos - v * sin, centre_y + u * sin + v * cos
        from_y, to_y = _clamp(y0, half_y), _clamp(y1, half_y)
        if from_y != to_y:
            from_x = x0 + (x1 - x0) * ((from_y - y0) / (y1 - y0))
            to_x = x0 + (x1 - x0) * ((to_y - y0) / (y1 - y0))
            area += _mean_clamped(min(from_x, to_x), max(from_x, to_x), half_x) * (to_y - from_y)
            travelled += abs(to_y - from_y)
        x0, y0 = x1, y1
    return area if area > _NOISE * half_x * travelled else 0.0


@kernel
def _shared_areas(a: Array, b: Array, areas: Array) -> None:
    for i in range(areas.shape[0]):
        for j in range(areas.shape[1]):
            areas[i, j] = _pair_area(a[i, j], b[i, j])


@kernel
def _nms_sorted(boxes: Array, threshold: float) -> Array:
    kept, count = np.empty(len(boxes), np.int64), 0
    for candidate in range(len(boxes)):
        box = boxes[candidate]
        for better in kept[:count]:
            shared = _pair_area(boxes[better], box)
            if shared > 0 and shared > threshold * (box[3] * box[4] + boxes[better, 3] * boxes[better, 4] - shared):
                break
        else:
            kept[count] = candidate
            count += 1
    survives = np.zeros(len(boxes), np.bool_)
    survives[kept[:count]] = True
    return survives


@kernel
def _points_in_boxes(columns: Array, boxes: Array, margin: float) -> Array:
    """`columns: [3, N]`. The inner loop has no branch, so it vectorises."""
    inside = np.empty((len(boxes), columns.shape[1]), np.bool_)
    xs, ys, zs = columns[0], columns[1], columns[2]
    for i in range(len(boxes)):
        cx, cy, cz, dx, dy, dz, heading = boxes[i]
        cos, sin, row = math.cos(heading), math.sin(heading), inside[i]
        for j in range(len(row)):
            x, y = xs[j] - cx, ys[j] - cy
            row[j] = (
                (abs(x * cos + y * sin) <= dx / 2 + margin)
                & (abs(y * cos - x * sin) <= dy / 2 + margin)
                & (abs(zs[j] - cz) <= dz / 2)
            )
    return inside
