import numpy as np
import torch
from torch import Tensor

_PAIRS_AT_ONCE = 1 << 20  # bounds the temporaries


def _into_frame(x: Tensor, y: Tensor, heading: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = heading.cos(), heading.sin()
    return x * cos + y * sin, y * cos - x * sin


def intersection_area(a: Tensor, b: Tensor) -> Tensor:
    """`[N, M, 7]` twice -> `[N, M]`: the area that the footprints share."""
    rows = max(1, _PAIRS_AT_ONCE // max(1, a.shape[1]))
    return torch.cat([_shared_area(*pair) for pair in zip(a.split(rows), b.split(rows), strict=True)])


def _shared_area(a: Tensor, b: Tensor) -> Tensor:
    """Clamping a's outline into b encloses their intersection, whose area is then the integral of x dy.

    Unlike polygon clipping this is continuous in the boxes, so coincident edges are no special case.
    """
    a, b = a[..., None], b[..., None]  # the last axis counts a's corners
    half_x, half_y = b[..., 3, :] / 2, b[..., 4, :] / 2
    along, across = a[..., 3, :] / 2, a[..., 4, :] / 2
    corners = torch.cat([along, -along, -along, along], -1), torch.cat([across, across, -across, -across], -1)
    centre = _into_frame(a[..., 0, :] - b[..., 0, :], a[..., 1, :] - b[..., 1, :], b[..., 6, :])
    offset = _into_frame(*corners, b[..., 6, :] - a[..., 6, :])
    x0, y0 = centre[0] + offset[0], centre[1] + offset[1]
    x1, y1 = x0.roll(-1, -1), y0.roll(-1, -1)

    # The part of each edge that lies within b's span of y, and the mean of the clamped x along it.
    from_y, to_y = y0.clamp(-half_y, half_y), y1.clamp(-half_y, half_y)
    rise = torch.where(y1 == y0, 1, y1 - y0)
    ends = [x0 + (x1 - x0) * ((y - y0) / rise).clamp(0, 1) for y in (from_y, to_y)]
    low, high = torch.minimum(*ends), torch.maximum(*ends)
    inner_low, inner_high = low.clamp(-half_x, half_x), high.clamp(-half_x, half_x)
    left, right = (high.minimum(-half_x) - low).clamp(min=0), (high - low.maximum(half_x)).clamp(min=0)
    inner = inner_high - inner_low
    integral = (right - left) * half_x + inner * (inner_low + inner_high) / 2
    mean_x = torch.where(high > low, integral / (left + inner + right), inner_low)

    area = (mean_x * (to_y - from_y)).sum(-1)
    # Disjoint boxes cancel only up to rounding, and callers rely on an exact zero.
    noise = 4 * torch.finfo(area.dtype).eps * (half_x * (to_y - from_y).abs()).sum(-1)
    has_area = (torch.minimum(a[..., 3:5, 0], b[..., 3:5, 0]) > 0).all(-1)
    return torch.where(has_area & (area > noise), area, 0)


def nms_sorted(boxes: Tensor, threshold: float) -> Tensor:
    """Which of `boxes: [N, 7]`, sorted best first, survive."""
    x, y, radius = boxes[:, 0], boxes[:, 1], boxes[:, 3:5].norm(dim=1) / 2
    near = torch.hypot(x[:, None] - x, y[:, None] - y) <= radius[:, None] + radius
    better, worse = near.triu(1).nonzero().unbind(1)
    shared, area = intersection_area(boxes[better, None], boxes[worse, None])[:, 0], boxes[:, 3] * boxes[:, 4]
    suppresses = torch.zeros_like(near)
    suppresses[better, worse] = shared > threshold * (area[better] + area[worse] - shared)

    dropped = np.zeros(len(boxes), bool)
    for position, row in enumerate(suppresses.cpu().numpy()):  # each decision depends on those before it
        if not dropped[position]:
            dropped |= row
    return torch.from_numpy(~dropped).to(boxes.device)


def points_in_boxes(points: Tensor, boxes: Tensor, margin: float) -> Tensor:
    x, y, z = (points[None] - boxes[:, None, :3]).unbind(-1)
    along, across = _into_frame(x, y, boxes[:, 6:7])
    half = boxes[:, 3:6, None] / 2
    return (along.abs() <= half[:, 0] + margin) & (across.abs() <= half[:, 1] + margin) & (z.abs() <= half[:, 2])
