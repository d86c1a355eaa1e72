"""Rotated boxes, as rows of x, y, z, dx, dy, dz, heading. Overlaps are computed pair by pair, in float64."""

import math

import numpy as np
import torch
from torch import Tensor

from pcdet.jit import kernel
from pcdet.structures.geometry import Array

_NOISE = 4 * np.finfo(np.float64).eps


def intersection_area(a: Tensor, b: Tensor) -> Tensor:
    """`[N, M, 7]` twice, broadcast or not -> `[N, M]`: the area that the footprints share."""
    areas = torch.empty(a.shape[:2], dtype=a.dtype)
    _intersection_areas(a.numpy(), b.numpy(), areas.numpy())
    return areas


def nms_sorted(boxes: Tensor, counts: Tensor, threshold: float) -> Tensor:
    """`[G, N]` bool: which of the first `counts: [G]` of `boxes: [G, N, 7]`, sorted best first, suppression keeps."""
    kept = np.zeros(boxes.shape[:2], bool)
    for group, count in enumerate(counts.tolist()):
        kept[group, :count] = _nms_sorted(boxes[group, :count].double().contiguous().numpy(), float(threshold))
    return torch.from_numpy(kept)


def points_in_boxes(points: Tensor, boxes: Tensor, margin: float) -> Tensor:
    """`[P, 3]` and `[N, 7]` -> `[N, P]` bool."""
    columns = np.ascontiguousarray(points.numpy().T)
    return torch.from_numpy(_points_in_boxes(columns, boxes.double().contiguous().numpy(), float(margin)))


@kernel
def _clamp(value: float, bound: float) -> float:
    return min(max(value, -bound), bound)


@kernel
def _mean_clamped(low: float, high: float, bound: float) -> float:
    """The mean of clamp(x) for x from `low` to `high`."""
    inner_low = _clamp(low, bound)
    inner_high = _clamp(high, bound)
    if high <= low:
        return inner_low
    # The lengths of the parts that lie left of the bounds, right of them, and between them.
    left = max(min(high, -bound) - low, 0.0)
    right = max(high - max(low, bound), 0.0)
    inner = inner_high - inner_low
    return ((right - left) * bound + inner * (inner_low + inner_high) / 2) / (left + inner + right)


@kernel
def _pair_area(a: Array, b: Array) -> float:
    """The integral of x dy along a's outline, clamped into b. The reference explains why that is their intersection."""
    dx = np.float64(a[0]) - b[0]
    dy = np.float64(a[1]) - b[1]
    reach = (a[3] + a[4] + b[3] + b[4]) / 2
    if not (dx * dx + dy * dy <= reach * reach and min(a[3], a[4], b[3], b[4]) > 0):  # far apart, empty or NaN
        return 0.0

    # a's centre and heading in the frame of b.
    cos_b = math.cos(np.float64(b[6]))
    sin_b = math.sin(np.float64(b[6]))
    centre_x = dx * cos_b + dy * sin_b
    centre_y = dy * cos_b - dx * sin_b
    cos = math.cos(np.float64(a[6]) - b[6])
    sin = math.sin(np.float64(a[6]) - b[6])
    half_x = b[3] / 2
    half_y = b[4] / 2
    along = a[3] / 2
    across = a[4] / 2

    # Each edge runs from (x0, y0) to (x1, y1), anticlockwise from the front right corner.
    area = 0.0
    travelled = 0.0
    x0 = centre_x + along * cos + across * sin
    y0 = centre_y + along * sin - across * cos
    for corner_x, corner_y in ((along, across), (-along, across), (-along, -across), (along, -across)):
        x1 = centre_x + corner_x * cos - corner_y * sin
        y1 = centre_y + corner_x * sin + corner_y * cos
        from_y = _clamp(y0, half_y)
        to_y = _clamp(y1, half_y)
        if from_y != to_y:
            from_x = x0 + (x1 - x0) * ((from_y - y0) / (y1 - y0))
            to_x = x0 + (x1 - x0) * ((to_y - y0) / (y1 - y0))
            area += _mean_clamped(min(from_x, to_x), max(from_x, to_x), half_x) * (to_y - from_y)
            travelled += abs(to_y - from_y)
        x0 = x1
        y0 = y1

    if area > _NOISE * half_x * travelled:  # disjoint boxes cancel only up to rounding
        return area
    return 0.0


@kernel
def _intersection_areas(a: Array, b: Array, areas: Array) -> None:
    for i in range(areas.shape[0]):
        for j in range(areas.shape[1]):
            areas[i, j] = _pair_area(a[i, j], b[i, j])


@kernel
def _nms_sorted(boxes: Array, threshold: float) -> Array:
    """A box is compared only with those that were kept, and only until one suppresses it."""
    kept = np.empty(len(boxes), np.int64)
    count = 0
    for candidate in range(len(boxes)):
        box = boxes[candidate]
        for better in kept[:count]:
            intersection = _pair_area(boxes[better], box)
            if intersection > 0:
                union = box[3] * box[4] + boxes[better, 3] * boxes[better, 4] - intersection
                if intersection > threshold * union:
                    break
        else:
            kept[count] = candidate
            count += 1
    mask = np.zeros(len(boxes), np.bool_)
    mask[kept[:count]] = True
    return mask


@kernel
def _points_in_boxes(columns: Array, boxes: Array, margin: float) -> Array:
    """`columns: [3, P]`. The inner loop has no branch, so it vectorises."""
    inside = np.empty((len(boxes), columns.shape[1]), np.bool_)
    xs = columns[0]
    ys = columns[1]
    zs = columns[2]
    for box in range(len(boxes)):
        centre_x, centre_y, centre_z, dx, dy, dz, heading = boxes[box]
        cos = math.cos(heading)
        sin = math.sin(heading)
        in_box = inside[box]
        for point in range(len(in_box)):
            x = xs[point] - centre_x
            y = ys[point] - centre_y
            within_length = abs(x * cos + y * sin) <= dx / 2 + margin
            within_width = abs(y * cos - x * sin) <= dy / 2 + margin
            within_height = abs(zs[point] - centre_z) <= dz / 2
            in_box[point] = within_length & within_width & within_height
    return inside
