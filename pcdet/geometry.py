"""Box geometry that several layers share.

A box is (x, y, z, dx, dy, dz, heading): the geometric centre and the size in metres, dx along the heading,
and the heading in radians, counter-clockwise from +x. The LiDAR frame has x forward, y left and z up.
"""

import math
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Angles = TypeVar("Angles", bound=Any)  # an array or a tensor

_FOOTPRINT = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]) / 2


def wrap_angle(angle: Angles, offset: float = 0.5, period: float = 2 * math.pi) -> Angles:
    """Move `angle` by whole periods into [-offset * period, (1 - offset) * period)."""
    return angle - (angle / period + offset) // 1 * period


def rotate_xy(xy: Array, angle: Array | float) -> Array:
    """Turn `xy: [..., 2]` counter-clockwise about the origin by `angle: [...]`."""
    cos, sin = np.cos(angle).astype(xy.dtype), np.sin(angle).astype(xy.dtype)
    x, y = xy[..., 0], xy[..., 1]
    return np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1)


def footprints(boxes: Array) -> Array:
    """`boxes: [N, 7]` -> `[N, 4, 2]` corners in x and y, counter-clockwise from the front left."""
    return boxes[:, None, :2] + rotate_xy(_FOOTPRINT * boxes[:, None, 3:5], boxes[:, None, 6])


def transform_points(target_from_source: Array, points: Array) -> Array:
    """Apply the first three rows of a homogeneous matrix to `points: [..., 3]`."""
    return points @ target_from_source[:3, :3].T + target_from_source[:3, 3]
