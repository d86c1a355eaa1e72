"""Rotated boxes, as rows of x, y, z, dx, dy, dz, heading."""

import numpy as np
import torch
from torch import Tensor

from pcdet.ops.transfers import upload
from pcdet.structures.geometry import Array

_PAIRS_AT_ONCE = 1 << 20  # bounds the temporaries


def intersection_area(a: Tensor, b: Tensor) -> Tensor:
    """`[N, M, 7]` twice -> `[N, M]`: the area that the footprints share.

    In b's frame, b is a centred, upright rectangle. Clamping a's outline into that rectangle gives a closed curve that
    encloses their intersection, and by Green's theorem its area is the integral of x dy along the curve.

    Unlike polygon clipping this is continuous in the boxes, so coincident edges are no special case.
    """
    rows_at_once = max(1, _PAIRS_AT_ONCE // max(1, a.shape[1]))
    parts = zip(a.split(rows_at_once), b.split(rows_at_once), strict=True)
    return torch.cat([_intersection_area(part_a, part_b) for part_a, part_b in parts])


def _intersection_area(a: Tensor, b: Tensor) -> Tensor:
    half_x = b[..., 3:4] / 2
    half_y = b[..., 4:5] / 2
    x0, y0 = _corners_in_frame(a, b)  # the last axis counts a's edges, which run from (x0, y0) to (x1, y1)
    x1 = torch.cat([x0[..., 1:], x0[..., :1]], -1)
    y1 = torch.cat([y0[..., 1:], y0[..., :1]], -1)

    # The part of each edge that lies within b's span of y.
    from_y = y0.clamp(-half_y, half_y)
    to_y = y1.clamp(-half_y, half_y)
    rise = torch.where(y1 == y0, 1, y1 - y0)
    from_x = x0 + (x1 - x0) * ((from_y - y0) / rise).clamp(0, 1)
    to_x = x0 + (x1 - x0) * ((to_y - y0) / rise).clamp(0, 1)

    mean_x = _mean_clamped(torch.minimum(from_x, to_x), torch.maximum(from_x, to_x), half_x)
    area = (mean_x * (to_y - from_y)).sum(-1)

    # Disjoint boxes cancel only up to rounding, and callers rely on an exact zero.
    noise = 4 * torch.finfo(area.dtype).eps * (half_x * (to_y - from_y).abs()).sum(-1)
    has_area = (torch.minimum(a[..., 3:5], b[..., 3:5]) > 0).all(-1)
    return torch.where(has_area & (area > noise), area, 0)


def _into_frame(x: Tensor, y: Tensor, heading: Tensor) -> tuple[Tensor, Tensor]:
    """A vector's components along and across a heading."""
    cos = heading.cos()
    sin = heading.sin()
    return x * cos + y * sin, y * cos - x * sin


def _corners_in_frame(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """x and y `[..., 4]` of a's corners, anticlockwise, in the frame of b."""
    along = a[..., 3:4] / 2
    across = a[..., 4:5] / 2
    corner_x = torch.cat([along, -along, -along, along], -1)
    corner_y = torch.cat([across, across, -across, -across], -1)
    centre_x, centre_y = _into_frame(a[..., 0:1] - b[..., 0:1], a[..., 1:2] - b[..., 1:2], b[..., 6:7])
    offset_x, offset_y = _into_frame(corner_x, corner_y, b[..., 6:7] - a[..., 6:7])
    return centre_x + offset_x, centre_y + offset_y


def _mean_clamped(low: Tensor, high: Tensor, bound: Tensor) -> Tensor:
    """The mean of clamp(x, -bound, bound) for x from `low` to `high`."""
    inner_low = low.clamp(-bound, bound)
    inner_high = high.clamp(-bound, bound)
    # The lengths of the parts that lie left of the bounds, between them, and right of them.
    left = (high.minimum(-bound) - low).clamp(min=0)
    inner = inner_high - inner_low
    right = (high - low.maximum(bound)).clamp(min=0)
    integral = (right - left) * bound + inner * (inner_low + inner_high) / 2
    return torch.where(high > low, integral / (left + inner + right), inner_low)


def nms_sorted(boxes: Tensor, counts: Tensor, threshold: float) -> Tensor:
    """`[G, N]` bool: which of the first `counts: [G]` of `boxes: [G, N, 7]`, sorted best first, suppression keeps."""
    kept = np.zeros(boxes.shape[:2], bool)
    for group, count in enumerate(counts.tolist()):
        if count:
            kept[group, :count] = _choose_greedily(_suppression_matrix(boxes[group, :count], threshold).cpu().numpy())
    return upload(torch.from_numpy(kept), boxes.device)


def _choose_greedily(suppresses: Array) -> Array:
    """On the host, since each decision depends on those before it."""
    dropped = np.zeros(len(suppresses), bool)
    for position, row in enumerate(suppresses):
        if not dropped[position]:
            dropped |= row
    return ~dropped


def _suppression_matrix(boxes: Tensor, threshold: float) -> Tensor:
    """bool `[N, N]`: whether a box would suppress a later one."""
    suppresses = boxes.new_zeros(len(boxes), len(boxes), dtype=torch.bool)
    for pairs in nearby_pairs(boxes).split(_PAIRS_AT_ONCE):
        better, worse = pairs.unbind(1)
        suppresses[better, worse] = overlaps_too_much(boxes[better], boxes[worse], threshold)
    return suppresses


def nearby_pairs(boxes: Tensor) -> Tensor:
    """`[P, 2]`: the rows, the earlier first, of the boxes `[N, 7]` whose circumscribed circles meet."""
    x = boxes[:, 0]
    y = boxes[:, 1]
    radius = boxes[:, 3:5].norm(dim=1) / 2
    circles_meet = (x[:, None] - x).square() + (y[:, None] - y).square() <= (radius[:, None] + radius).square()
    rows = torch.arange(boxes.shape[0], device=boxes.device)
    return (circles_meet & (rows[:, None] < rows)).nonzero()


def overlaps_too_much(better: Tensor, worse: Tensor, threshold: float) -> Tensor:
    """bool `[P]`: whether the IoU of each pair of footprints, `[P, 7]` twice, is above the threshold."""
    intersection = _intersection_area(better, worse)
    union = better[:, 3] * better[:, 4] + worse[:, 3] * worse[:, 4] - intersection
    return intersection > threshold * union


def points_in_boxes(points: Tensor, boxes: Tensor, margin: float) -> Tensor:
    """`[P, 3]` and `[N, 7]` -> `[N, P]` bool. `margin` widens each side in x and y."""
    x, y, z = (points[None] - boxes[:, None, :3]).unbind(-1)
    along, across = _into_frame(x, y, boxes[:, 6:7])
    half_length, half_width, half_height = (boxes[:, 3:6, None] / 2).unbind(1)
    in_footprint = (along.abs() <= half_length + margin) & (across.abs() <= half_width + margin)
    return in_footprint & (z.abs() <= half_height)
