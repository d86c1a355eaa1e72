"""Box geometry that several layers share.

A box is (x, y, z, dx, dy, dz, heading): the geometric centre and the size in metres, dx along the heading,
and the heading in radians, counter-clockwise from +x. The LiDAR frame has x forward, y left and z up.

A matrix is named `target_from_source`, so that in `c_from_b @ b_from_a` the frames in the middle match.
"""

import math
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Angles = TypeVar("Angles", bound=Any)  # an array or a tensor

_UNIT_FOOTPRINT = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]) / 2

# Files store a quaternion as w, x, y, z, and scipy as x, y, z, w.
_W_LAST = [1, 2, 3, 0]
_W_FIRST = [3, 0, 1, 2]


def wrap_angle(angle: Angles, offset: float = 0.5, period: float = 2 * math.pi) -> Angles:
    """Move `angle` by whole periods into [-offset * period, (1 - offset) * period). By default that is [-pi, pi)."""
    periods = (angle / period + offset) // 1
    return angle - periods * period


def rotate_xy(xy: Array, angle: Array | float) -> Array:
    """Turn `xy: [..., 2]` counter-clockwise about the origin by `angle: [...]`, in the precision of `xy`."""
    cos = np.cos(angle).astype(xy.dtype)
    sin = np.sin(angle).astype(xy.dtype)
    x = xy[..., 0]
    y = xy[..., 1]
    return np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1)


def footprints(boxes: Array) -> Array:
    """The corners `[N, 4, 2]` of `boxes: [N, 7]` seen from above, counter-clockwise from the front left."""
    centres = boxes[:, None, :2]
    sizes = boxes[:, None, 3:5]
    return centres + rotate_xy(_UNIT_FOOTPRINT * sizes, boxes[:, None, 6])


def transform_points(target_from_source: Array, points: Array) -> Array:
    """Apply the first three rows of a homogeneous matrix to `points: [..., 3]`."""
    return points @ target_from_source[:3, :3].T + target_from_source[:3, 3]


def rotation_matrices(quaternions: Array) -> Array:
    """Convert quaternions `[N, 4]`, w first, to matrices `[N, 3, 3]`."""
    from scipy.spatial.transform import Rotation  # slow to import

    if len(quaternions) == 0:
        return np.zeros((0, 3, 3))
    return Rotation.from_quat(quaternions[:, _W_LAST]).as_matrix()


def quaternions(matrices: Array) -> Array:
    """Convert rotation matrices `[N, 3, 3]` to quaternions `[N, 4]`, w first."""
    from scipy.spatial.transform import Rotation  # slow to import

    if len(matrices) == 0:
        return np.zeros((0, 4))
    return Rotation.from_matrix(matrices).as_quat()[:, _W_FIRST]


def turns_about_z(angles: Array) -> Array:
    """The matrices `[N, 3, 3]` that turn counter-clockwise about the vertical by `angles: [N]`."""
    cos = np.cos(angles)
    sin = np.sin(angles)
    matrices = np.tile(np.eye(3), (len(angles), 1, 1))
    matrices[:, :2, :2] = np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2)
    return matrices


def rotation_from_angles(roll: float, pitch: float, yaw: float) -> Array:
    """The matrix `[3, 3]` that turns about the fixed x, then y, then z axis."""
    about_x, about_y, about_z = turns_about_z(np.array([roll, pitch, yaw], float))
    return about_z @ np.roll(about_y, 2, axis=(0, 1)) @ np.roll(about_x, 1, axis=(0, 1))


def angles_from_rotation(matrix: Array) -> tuple[float, float, float]:
    """The roll, pitch and yaw for which `rotation_from_angles` gives this matrix `[3, 3]`."""
    roll = math.atan2(matrix[2, 1], matrix[2, 2])
    pitch = math.atan2(-matrix[2, 0], math.hypot(matrix[2, 1], matrix[2, 2]))
    yaw = math.atan2(matrix[1, 0], matrix[0, 0])
    return roll, pitch, yaw


def headings(matrices: Array) -> Array:
    """The angles `[N]` at which the x axis of each rotation `[N, 3, 3]` points, seen from above."""
    return np.arctan2(matrices[:, 1, 0], matrices[:, 0, 0])


def map_headings(target_from_source: Array, angles: Array) -> Array:
    """Where directions of a plane, at `angles: [N]`, point after the linear map `[2, 2]`."""
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=-1) @ target_from_source.T
    return np.arctan2(directions[..., 1], directions[..., 0])


def first_in_each_cell(u: Array, v: Array) -> Array:
    """Thin points `u: [N]`, `v: [N]` of a plane: the ascending rows of those that are first in their unit square."""
    cell_u = np.floor(u).astype(np.int64)
    cell_v = np.floor(v).astype(np.int64)
    _, first_rows = np.unique((cell_u << 32) + cell_v, return_index=True)
    return np.sort(first_rows)
