"""Intersection, non-maximum suppression and point tests for rotated boxes.

A box is a float32 row of x, y, z, dx, dy, dz and heading, in metres and radians. Its *footprint* is the rectangle that
it covers when seen from above. The kernels pass one around as a tuple of five tiles, from `_load_footprint`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks, program

_BLOCK = 256  # pairs for one program of `_shared_areas`, and earlier boxes for one step of `_sweep`
_WORD = 32  # boxes whose flags fit in one int32
# One program's tile in `_inside`.
_BOXES = 8
_POINTS = 128
_NOISE = tl.constexpr(4 * torch.finfo(torch.float32).eps)  # bounds the relative rounding error in an area's terms


def intersection_area(a: Tensor, b: Tensor) -> Tensor:
    """Finds the area that the footprints of each pair of boxes share.

    Reference: `pcdet.ops.reference.boxes.intersection_area`.

    Args:
        a: `[N, M, 7]`, with any strides. So boxes that were expanded along an axis are not copied.
        b: Likewise.

    Returns:
        `[N, M]`, in square metres.
    """
    rows, columns = a.shape[:2]
    areas = a.new_empty(rows, columns)
    grid = (blocks(rows * columns, _BLOCK),)
    _shared_areas(grid, a, b, areas, rows, columns, *a.stride(), *b.stride(), _BLOCK)
    return areas


def nms_sorted(boxes: Tensor, counts: Tensor, threshold: float) -> Tensor:
    """Greedy non-maximum suppression by the IoU of the footprints, with no host read.

    `_suppression` compares all pairs in parallel, and keeps one bit for each. `_sweep` then makes the greedy choice.

    Reference: `pcdet.ops.reference.boxes.nms_sorted`.

    Args:
        boxes: `[G, N, 7]`: groups that do not affect each other, each sorted best first.
        counts: `[G]` int64: how many of each group's rows are boxes. The rest costs no work.
        threshold: A box is dropped if its IoU with a better box that is kept is above this.

    Returns:
        `[G, N]` bool: which boxes are kept.
    """
    groups, rows, _ = boxes.shape
    words = blocks(rows, _WORD)
    counts = counts.contiguous()
    suppresses = boxes.new_empty(groups, words, rows, dtype=torch.int32)
    kept = boxes.new_zeros(groups, rows, dtype=torch.int8)
    grid = (words, words, groups)
    _suppression(grid, boxes.contiguous(), counts, suppresses, rows, float(threshold), _WORD, num_warps=8)
    if rows:
        # One stage, so that no load is moved ahead into an earlier round, before its value is written.
        _sweep((groups,), suppresses, counts, kept, rows, _WORD, _BLOCK, num_warps=8, num_stages=1)
    return kept.view(torch.bool)


def points_in_boxes(points: Tensor, boxes: Tensor, margin: float) -> Tensor:
    """Finds which points lie in which boxes. A point on a face is inside.

    Reference: `pcdet.ops.reference.boxes.points_in_boxes`.

    Args:
        points: `[P, 3]` float32, in metres.
        boxes: `[N, 7]`, in the same frame.
        margin: Metres by which each of a box's four sides moves outwards. The top and the bottom stay.

    Returns:
        `[N, P]` bool.
    """
    point_count = len(points)
    box_count = len(boxes)
    inside = points.new_empty(box_count, point_count, dtype=torch.int8)
    # Either count may be large, and only the first axis of a grid can have more than 65,535 programs.
    grid = (blocks(point_count, _POINTS) * blocks(box_count, _BOXES),)
    inputs = (points.contiguous(), boxes.contiguous())
    _inside(grid, *inputs, inside, point_count, box_count, float(margin), _POINTS, _BOXES)
    return inside.view(torch.bool)


@Kernel
def _shared_areas(
    a: tl.tensor,  # [rows, columns, 7]
    b: tl.tensor,  # [rows, columns, 7]
    areas: tl.tensor,  # out: [rows, columns]
    rows: tl.int64,
    columns: tl.int64,
    a_row_stride: tl.int64,
    a_column_stride: tl.int64,
    a_value_stride: tl.int64,
    b_row_stride: tl.int64,
    b_column_stride: tl.int64,
    b_value_stride: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes `[BLOCK]` pairs, one to a lane. They are counted flat, so a single column fills a tile too."""
    pair = block(0, BLOCK)
    row = pair // columns
    column = pair % columns
    footprint_a = _load_footprint(a + row * a_row_stride + column * a_column_stride, a_value_stride, row < rows)
    footprint_b = _load_footprint(b + row * b_row_stride + column * b_column_stride, b_value_stride, row < rows)
    tl.store(areas + pair, _intersection_area(footprint_a, footprint_b), mask=row < rows)


@Kernel
def _suppression(
    boxes: tl.tensor,  # [groups, rows, 7]
    counts: tl.tensor,  # [groups]
    suppresses: tl.tensor,  # out: [groups, words, rows]
    rows: tl.int64,
    threshold: float,
    WORD: tl.constexpr,
) -> None:
    """One program compares `[WORD, WORD]` pairs, better boxes by worse ones, and packs each row into an int32.

    Bit j of `suppresses[group, word, i]` says that box i, if it is kept, suppresses the later box word * WORD + j.
    Programs below the diagonal or in the padding have no such pairs. They write nothing, and `_sweep` never reads
    their entries.
    """
    group = program(2)
    box_count = tl.load(counts + group)
    boxes += group * rows * 7
    suppresses += group * tl.cdiv(rows, WORD) * rows
    if (program(1) >= program(0)) & (program(1) * WORD < box_count):
        better = block(0, WORD)
        worse = block(1, WORD)
        a = _load_footprint(boxes + better[:, None] * 7, 1, better[:, None] < box_count)  # [WORD, 1]
        b = _load_footprint(boxes + worse[None, :] * 7, 1, worse[None, :] < box_count)  # [1, WORD]
        intersection = _intersection_area(a, b)
        union = 4 * (_quarter_area(a) + _quarter_area(b)) - intersection

        is_later = better[:, None] < worse[None, :]
        is_suppressed = is_later & (intersection > 0) & (intersection > threshold * union)
        bits = tl.sum(is_suppressed.to(tl.int32) << tl.arange(0, WORD)[None, :], axis=1)
        tl.store(suppresses + program(1) * rows + better, bits, mask=better < box_count)


@Kernel
def _sweep(
    suppresses: tl.tensor,  # [groups, words, rows], from `_suppression`
    counts: tl.tensor,  # [groups]
    kept: tl.tensor,  # out: [groups, rows], zeros at first, which later rounds read back
    rows: tl.int64,
    WORD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A single program makes the greedy choice for a group, since each decision depends on those before it.

    A round decides `WORD` boxes, whose flags are the bits of one int32, `dropped`.
    """
    group = program(0)
    box_count = tl.load(counts + group)
    suppresses += group * tl.cdiv(rows, WORD) * rows
    kept += group * rows

    bit = tl.arange(0, WORD)
    for word in range(tl.cdiv(box_count, WORD)):
        first_box = word * WORD
        victims = suppresses + word * rows  # by box: those of this word that it suppresses

        # The boxes of earlier words are decided, so `[BLOCK]` of them at a time can add their victims.
        dropped_by_lane = tl.zeros((BLOCK,), tl.int32)
        for first_earlier in range(0, first_box, BLOCK):
            earlier = tl.arange(0, BLOCK).to(tl.int64) + first_earlier
            is_kept = tl.load(kept + earlier, mask=earlier < first_box, other=0, volatile=True) != 0
            dropped_by_lane |= tl.load(victims + earlier, mask=is_kept, other=0)
        # The OR of all lanes: unpack to `[BLOCK, WORD]` bits, take each column's maximum, and pack again.
        unpacked = (dropped_by_lane[:, None] >> bit[None, :]) & 1
        dropped = tl.sum(tl.max(unpacked, axis=0) << bit)

        # Within the word, the boxes take their turns.
        for i in tl.static_range(WORD):
            box_victims = tl.load(victims + first_box + i, mask=first_box + i < box_count, other=0)
            survives = ((dropped >> i) & 1) == 0
            dropped |= tl.where(survives, box_victims, 0)

        box = bit.to(tl.int64) + first_box
        tl.store(kept + box, (1 - ((dropped >> bit) & 1)).to(tl.int8), mask=box < box_count)
        tl.debug_barrier()  # __syncthreads(): the other warps read these flags in the next round


@Kernel
def _inside(
    points: tl.tensor,  # [point_count, 3]
    boxes: tl.tensor,  # [box_count, 7]
    inside: tl.tensor,  # out: [box_count, point_count]
    point_count: tl.int64,
    box_count: tl.int64,
    margin: float,
    POINTS: tl.constexpr,
    BOXES: tl.constexpr,
) -> None:
    """One program fills a `[BOXES, POINTS]` tile, by moving each point into each box's frame."""
    tiles_per_row = tl.cdiv(point_count, POINTS)
    point = (program(0) % tiles_per_row * POINTS + tl.arange(0, POINTS))[None, :]
    box = (program(0) // tiles_per_row * BOXES + tl.arange(0, BOXES))[:, None]
    is_point = point < point_count
    is_box = box < box_count

    # From each box's centre to each point.
    centre_x, centre_y, half_length, half_width, heading = _load_footprint(boxes + box * 7, 1, is_box)
    x = tl.load(points + point * 3, mask=is_point, other=0) - centre_x
    y = tl.load(points + point * 3 + 1, mask=is_point, other=0) - centre_y
    point_z = tl.load(points + point * 3 + 2, mask=is_point, other=0)
    centre_z = tl.load(boxes + box * 7 + 2, mask=is_box, other=0)
    z = point_z - centre_z

    cos = tl.cos(heading)
    sin = tl.sin(heading)
    half_height = tl.load(boxes + box * 7 + 5, mask=is_box, other=0) * 0.5
    within_length = tl.abs(x * cos + y * sin) <= half_length + margin
    within_width = tl.abs(y * cos - x * sin) <= half_width + margin
    in_footprint = within_length & within_width

    is_pair = is_point & is_box
    pointers = inside + box * point_count + point
    is_inside = in_footprint & (tl.abs(z) <= half_height)
    tl.store(pointers, is_inside.to(tl.int8), mask=is_pair)


@triton.jit
def _load_footprint(box: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The footprints of a tile of pointers to boxes, whose values lie `stride` apart. A masked one has no area."""
    x = tl.load(box, mask=mask, other=0)
    y = tl.load(box + stride, mask=mask, other=0)
    half_length = tl.load(box + 3 * stride, mask=mask, other=0) * 0.5
    half_width = tl.load(box + 4 * stride, mask=mask, other=0) * 0.5
    heading = tl.load(box + 6 * stride, mask=mask, other=0)
    return x, y, half_length, half_width, heading


@triton.jit
def _quarter_area(footprint: tl.tuple) -> tl.tensor:
    _x, _y, half_length, half_width, _heading = footprint
    return half_length * half_width


@triton.jit
def _intersection_area(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """The area that two footprints share. Their tiles broadcast against each other.

    In b's frame, b is a centred, upright rectangle. Clamping a's outline into it gives a closed curve around their
    intersection, and by Green's theorem the area is the integral of x dy along that curve. Unlike polygon clipping this
    needs no list of vertices and no branch, so every lane does the same work.
    """
    a_x, a_y, half_length, half_width, a_heading = a
    b_x, b_y, half_x, half_y, b_heading = b

    # a's centre, in b's frame.
    offset_x = a_x - b_x
    offset_y = a_y - b_y
    b_cos = tl.cos(b_heading)
    b_sin = tl.sin(b_heading)
    x = offset_x * b_cos + offset_y * b_sin
    y = offset_y * b_cos - offset_x * b_sin

    # a's front left and rear left corners, from its centre. The other two are their opposites.
    cos = tl.cos(a_heading - b_heading)
    sin = tl.sin(a_heading - b_heading)
    front_x = half_length * cos - half_width * sin
    front_y = half_length * sin + half_width * cos
    rear_x = -half_length * cos - half_width * sin
    rear_y = -half_length * sin + half_width * cos

    # a's four edges, anticlockwise.
    left, left_rise = _edge_integral(x + front_x, y + front_y, x + rear_x, y + rear_y, half_x, half_y)
    rear, rear_rise = _edge_integral(x + rear_x, y + rear_y, x - front_x, y - front_y, half_x, half_y)
    right, right_rise = _edge_integral(x - front_x, y - front_y, x - rear_x, y - rear_y, half_x, half_y)
    front, front_rise = _edge_integral(x - rear_x, y - rear_y, x + front_x, y + front_y, half_x, half_y)
    area = left + rear + right + front

    # Disjoint boxes cancel only up to rounding, and callers rely on an exact zero.
    noise = half_x * (left_rise + rear_rise + right_rise + front_rise) * _NOISE
    has_area = (half_length > 0) & (half_width > 0) & (half_x > 0) & (half_y > 0)
    # A GPU's minimum drops a NaN, so one in the boxes has to be looked for. Only a NaN differs from itself.
    pose_sum = x + y + cos
    is_usable = has_area & (pose_sum == pose_sum)
    return tl.where(is_usable & (area > noise), area, 0.0)


@triton.jit
def _edge_integral(
    x0: tl.tensor, y0: tl.tensor, x1: tl.tensor, y1: tl.tensor, half_x: tl.tensor, half_y: tl.tensor
) -> tl.tuple:
    """The integral of x dy along an edge that is clamped into a centred rectangle, and the distance it covers in y."""
    # The part of the edge that lies within the rectangle's span of y.
    from_y = _clamp(y0, half_y)
    to_y = _clamp(y1, half_y)
    rise = tl.where(y1 == y0, 1.0, y1 - y0)
    from_x = x0 + (x1 - x0) * _clamp_to_unit((from_y - y0) / rise)
    to_x = x0 + (x1 - x0) * _clamp_to_unit((to_y - y0) / rise)

    mean_x = _mean_clamped(tl.minimum(from_x, to_x), tl.maximum(from_x, to_x), half_x)
    return mean_x * (to_y - from_y), tl.abs(to_y - from_y)


@triton.jit
def _mean_clamped(low: tl.tensor, high: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """The mean of clamp(x, -bound, bound) for x from `low` to `high`."""
    inner_low = _clamp(low, bound)
    inner_high = _clamp(high, bound)
    # The lengths of the parts that lie left of the bounds, right of them, and between them.
    left = tl.maximum(tl.minimum(high, -bound) - low, 0.0)
    right = tl.maximum(high - tl.maximum(low, bound), 0.0)
    inner = inner_high - inner_low
    integral = (right - left) * bound + inner * (inner_low + inner_high) * 0.5
    has_length = high > low
    length = tl.where(has_length, left + inner + right, 1.0)
    return tl.where(has_length, integral / length, inner_low)


@triton.jit
def _clamp(value: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -bound), bound)


@triton.jit
def _clamp_to_unit(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0.0), 1.0)
