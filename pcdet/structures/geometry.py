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


def rotation_matrices(quaternions: Array) -> Array:
    """`[N, 4]`, w first, to `[N, 3, 3]`."""
    from scipy.spatial.transform import Rotation  # slow to import

    return Rotation.from_quat(quaternions[:, [1, 2, 3, 0]]).as_matrix() if len(quaternions) else np.zeros((0, 3, 3))


def quaternions(matrices: Array) -> Array:
    """The inverse of `rotation_matrices`."""
    from scipy.spatial.transform import Rotation

    return Rotation.from_matrix(matrices).as_quat()[:, [3, 0, 1, 2]] if len(matrices) else np.zeros((0, 4))


def turns_about_z(angles: Array) -> Array:
    """`[N, 3, 3]`."""
    matrices, (cos, sin) = np.tile(np.eye(3), (len(angles), 1, 1)), (np.cos(angles), np.sin(angles))
    matrices[:, :2, :2] = np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2)
    return matrices


def headings(matrices: Array) -> Array:
    """Where the x axis of each rotation `[N, 3, 3]` points, seen from above."""
    return np.arctan2(matrices[:, 1, 0], matrices[:, 0, 0])


def first_in_each_cell(u: Array, v: Array) -> Array:
    """The rows that come first in their unit square of the plane."""
    return np.sort(np.unique((np.floor(u).astype(np.int64) << 32) + np.floor(v).astype(np.int64), return_index=True)[1])
