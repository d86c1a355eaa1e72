"""Rotated boxes, as float32 rows of x, y, z, dx, dy, dz, heading."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks, program

_BLOCK = 256
_WORD = 32  # boxes whose suppression fits in one int32
_POINTS, _BOXES = 128, 8
_NOISE = tl.constexpr(4 * torch.finfo(torch.float32).eps)


def intersection_area(a: Tensor, b: Tensor) -> Tensor:
    """`[N, M, 7]` twice, broadcast or not -> `[N, M]`."""
    areas = a.new_empty(a.shape[:2])
    _shared_areas((blocks(areas.numel(), _BLOCK),), a, b, areas, *areas.shape, *a.stride(), *b.stride(), _BLOCK)
    return areas


def nms_sorted(boxes: Tensor, threshold: float) -> Tensor:
    """Which of `boxes: [N, 7]`, sorted best first, survive."""
    count, words = len(boxes), blocks(len(boxes), _WORD)
    suppresses, kept = boxes.new_empty(words, count, dtype=torch.int32), boxes.new_empty(count, dtype=torch.int8)
    _suppression((words, words), boxes.contiguous(), suppresses, count, float(threshold), _WORD, num_warps=8)
    _sweep((min(1, count),), suppresses, kept, count, _WORD, _BLOCK, num_warps=8, num_stages=1)
    return kept.view(torch.bool)


def points_in_boxes(points: Tensor, boxes: Tensor, margin: float) -> Tensor:
    inside = points.new_empty(len(boxes), len(points), dtype=torch.int8)
    grid = (blocks(len(points), _POINTS) * blocks(len(boxes), _BOXES),)
    _inside(
        grid, points.contiguous(), boxes.contiguous(), inside, len(points), len(boxes), float(margin), _POINTS, _BOXES
    )
    return inside.view(torch.bool)


@triton.jit
def _footprint(box: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """x, y, half the length, half the width, and the heading."""
    return (
        tl.load(box, mask=mask, other=0),
        tl.load(box + stride, mask=mask, other=0),
        tl.load(box + 3 * stride, mask=mask, other=0) * 0.5,
        tl.load(box + 4 * stride, mask=mask, other=0) * 0.5,
        tl.load(box + 6 * stride, mask=mask, other=0),
    )


@triton.jit
def _clamp(value: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -bound), bound)


@triton.jit
def _edge(x0: tl.tensor, y0: tl.tensor, x1: tl.tensor, y1: tl.tensor, half_x: tl.tensor, half_y: tl.tensor) -> tl.tuple:
    """The integral of x dy along an edge that is clamped into a centred rectangle, and the distance in y."""
    from_y, to_y = _clamp(y0, half_y), _clamp(y1, half_y)
    rise = tl.where(y1 == y0, 1.0, y1 - y0)
    from_x = x0 + (x1 - x0) * tl.minimum(tl.maximum((from_y - y0) / rise, 0.0), 1.0)
    to_x = x0 + (x1 - x0) * tl.minimum(tl.maximum((to_y - y0) / rise, 0.0), 1.0)
    low, high = tl.minimum(from_x, to_x), tl.maximum(from_x, to_x)
    inner_low, inner_high = _clamp(low, half_x), _clamp(high, half_x)
    left = tl.maximum(tl.minimum(high, -half_x) - low, 0.0)
    right = tl.maximum(high - tl.maximum(low, half_x), 0.0)
    inner = inner_high - inner_low
    integral = (right - left) * half_x + inner * (inner_low + inner_high) * 0.5
    mean_x = tl.where(high > low, integral / tl.where(high > low, left + inner + right, 1.0), inner_low)
    return mean_x * (to_y - from_y), tl.abs(to_y - from_y)


@triton.jit
def _area(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Of two footprints, by the method that the plain-torch twin explains."""
    dx, dy, along, across, half_x, half_y = a[0] - b[0], a[1] - b[1], a[2], a[3], b[2], b[3]
    cos, sin = tl.cos(b[4]), tl.sin(b[4])
    x, y = dx * cos + dy * sin, dy * cos - dx * sin
    cos, sin = tl.cos(a[4] - b[4]), tl.sin(a[4] - b[4])
    # a's front left and rear left corners, from its centre. The other two are their opposites.
    front_x, front_y = along * cos - across * sin, along * sin + across * cos
    rear_x, rear_y = -along * cos - across * sin, -along * sin + across * cos
    left, left_rise = _edge(x + front_x, y + front_y, x + rear_x, y + rear_y, half_x, half_y)
    rear, rear_rise = _edge(x + rear_x, y + rear_y, x - front_x, y - front_y, half_x, half_y)
    right, right_rise = _edge(x - front_x, y - front_y, x - rear_x, y - rear_y, half_x, half_y)
    front, front_rise = _edge(x - rear_x, y - rear_y, x + front_x, y + front_y, half_x, half_y)
    area, noise = left + rear + right + front, half_x * (left_rise + rear_rise + right_rise + front_rise) * _NOISE
    # A GPU's minimum drops a NaN, so one in the boxes has to be looked for.
    usable = (along > 0) & (across > 0) & (half_x > 0) & (half_y > 0) & (x + y + cos == x + y + cos)
    return tl.where(usable & (area > noise), area, 0.0)


@Kernel
def _shared_areas(
    a: tl.tensor, b: tl.tensor, areas: tl.tensor, rows: tl.int64, columns: tl.int64,
    a_row: tl.int64, a_column: tl.int64, a_value: tl.int64, b_row: tl.int64, b_column: tl.int64, b_value: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pair = block(0, BLOCK)
    row, column = pair // columns, pair % columns
    first = _footprint(a + row * a_row + column * a_column, a_value, row < rows)
    second = _footprint(b + row * b_row + column * b_column, b_value, row < rows)
    tl.store(areas + pair, _area(first, second), mask=row < rows)


@Kernel
def _suppression(
    boxes: tl.tensor, suppresses: tl.tensor, count: tl.int64, threshold: float, WORD: tl.constexpr
) -> None:
    """Bit j of `suppresses[word, i]` says that box i would suppress the later box word * WORD + j."""
    if program(1) >= program(0):
        better, worse = block(0, WORD), block(1, WORD)
        a = _footprint(boxes + better[:, None] * 7, 1, better[:, None] < count)
        b = _footprint(boxes + worse[None, :] * 7, 1, worse[None, :] < count)
        shared = _area(a, b)
        union = 4 * (a[2] * a[3] + b[2] * b[3]) - shared
        bits = (better[:, None] < worse[None, :]) & (shared > 0) & (shared > threshold * union)
        word = tl.sum(bits.to(tl.int32) << tl.arange(0, WORD)[None, :], axis=1)
        tl.store(suppresses + program(1) * count + better, word, mask=better < count)


@Kernel
def _sweep(suppresses: tl.tensor, kept: tl.tensor, count: tl.int64, WORD: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """One program decides a word of boxes at a time, since each decision depends on those before it."""
    bit = tl.arange(0, WORD)
    for word in range(tl.cdiv(count, WORD)):
        start, against = word * WORD, suppresses + word * count
        hits = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, start, BLOCK):
            earlier = tl.arange(0, BLOCK).to(tl.int64) + first
            alive = tl.load(kept + earlier, mask=earlier < start, other=0, volatile=True) != 0
            hits |= tl.load(against + earlier, mask=alive, other=0)
        dropped = tl.sum(tl.max((hits[:, None] >> bit[None, :]) & 1, axis=0) << bit)
        for i in tl.static_range(WORD):
            own = tl.load(against + start + i, mask=start + i < count, other=0)
            dropped |= tl.where((dropped >> i) & 1 == 0, own, 0)
        box = bit.to(tl.int64) + start
        tl.store(kept + box, (1 - ((dropped >> bit) & 1)).to(tl.int8), mask=box < count)
        tl.debug_barrier()  # the other warps read this in the next round


@Kernel
def _inside(
    points: tl.tensor, boxes: tl.tensor, inside: tl.tensor, point_count: tl.int64, box_count: tl.int64, margin: float,
    POINTS: tl.constexpr, BOXES: tl.constexpr,
) -> None:  # fmt: skip
    per_row = tl.cdiv(point_count, POINTS)
    point = (program(0) % per_row * POINTS + tl.arange(0, POINTS))[None, :]
    box = (program(0) // per_row * BOXES + tl.arange(0, BOXES))[:, None]
    is_point, is_box = point < point_count, box < box_count
    centre_x, centre_y, along, across, heading = _footprint(boxes + box * 7, 1, is_box)
    x = tl.load(points + point * 3, mask=is_point, other=0) - centre_x
    y = tl.load(points + point * 3 + 1, mask=is_point, other=0) - centre_y
    z = tl.load(points + point * 3 + 2, mask=is_point, other=0) - tl.load(boxes + box * 7 + 2, mask=is_box, other=0)
    cos, sin, upward = tl.cos(heading), tl.sin(heading), tl.load(boxes + box * 7 + 5, mask=is_box, other=0) * 0.5
    within = (tl.abs(x * cos + y * sin) <= along + margin) & (tl.abs(y * cos - x * sin) <= across + margin)
    tl.store(inside + box * point_count + point, (within & (tl.abs(z) <= upward)).to(tl.int8), mask=is_point & is_box)
