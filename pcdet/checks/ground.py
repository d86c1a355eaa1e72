"""Finds the ground in scans, to tell whether their sensor is tilted."""

import math
from collections.abc import Sequence

import numpy as np

from pcdet.checks.subsampling import thin
from pcdet.structures.geometry import Array

_POINTS = 2000  # of a scan
_MIN_POINTS = 100
_TRIALS = 200
_THICKNESS = 0.004  # of the ground, as a share of the scan's width
_MIN_GROUND_SHARE = 0.15  # of the points
_MAX_SHARE_BELOW = 0.05
_STEEPEST = math.radians(65)  # a steeper plane is a wall

_MIN_TILT = math.radians(4)  # roads slope by less
_MAX_SPREAD = math.radians(3)  # among the scans of a fixed sensor
_MIN_AGREEING_SHARE = 0.7
_MIN_BOXES = 3


def ground_normal(xyz: Array) -> Array | None:
    """Fit a plane to a scan by RANSAC: the largest one that is not a wall and has hardly anything under it.

    Args:
        xyz: `[N, 3]` finite points.

    Returns:
        Its upward unit normal `[3]`, or None if there is no such plane.
    """
    points = thin(xyz, _POINTS).astype(float)
    if len(points) < _MIN_POINTS:
        return None
    points -= np.median(points, axis=0)
    thickness = _THICKNESS * np.ptp(np.quantile(points, [0.05, 0.95], axis=0), axis=0).max()

    a, b, c = points[np.random.default_rng(0).integers(len(points), size=(3, _TRIALS))]
    normals = np.cross(b - a, c - a)
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-12)
    normals *= np.sign(normals[:, 2:])
    heights = normals @ points.T - (normals * a).sum(axis=1, keepdims=True)  # [trials, points]
    is_on_plane = np.abs(heights) < thickness
    is_lowest = (heights < -3 * thickness).mean(axis=1) < _MAX_SHARE_BELOW
    shares = is_on_plane.mean(axis=1) * (is_lowest & (normals[:, 2] > math.cos(_STEEPEST)))
    if shares.max() < _MIN_GROUND_SHARE:
        return None

    ground = points[is_on_plane[shares.argmax()]]
    _, axes = np.linalg.eigh(np.cov(ground.T))
    return axes[:, 0] * np.sign(axes[2, 0])


def common_tilt(normals: Sequence[Array | None], boxes: Array) -> Array | None:
    """Decide whether the sensor is tilted.

    Args:
        normals: What `ground_normal` gave for some scans.
        boxes: `[M, 7]` labels in the same frame. Objects stand on the ground, and not on a ramp or a roof.

    Returns:
        The ground's normal `[3]`, if it is notably tilted, and alike in most scans.
    """
    found = np.array([normal for normal in normals if normal is not None])
    if len(found) == 0:
        return None
    normal = np.median(found, axis=0)
    normal /= np.linalg.norm(normal)
    agreeing = np.count_nonzero(found @ normal > math.cos(_MAX_SPREAD))
    if normal[2] > math.cos(_MIN_TILT) or agreeing < _MIN_AGREEING_SHARE * len(normals):
        return None

    half_heights = boxes[:, 5] / 2
    bottoms_now = boxes[:, 2] - half_heights
    bottoms_levelled = boxes[:, :3] @ normal - half_heights
    if len(boxes) >= _MIN_BOXES and _spread(bottoms_levelled) > _spread(bottoms_now):
        return None
    return normal


def levelling_angles(normal: Array) -> tuple[float, float, float]:
    """The roll, pitch and yaw, in radians, that turn a unit normal `[3]` straight up."""
    x, y, z = normal.tolist()
    roll = math.atan2(y, z)
    pitch = -math.asin(x)
    return round(roll, 4), round(pitch, 4), 0


def tilt_degrees(normal: Array) -> float:
    """The angle between a unit normal `[3]` and the vertical."""
    return math.degrees(math.acos(normal[2]))


def _spread(values: Array) -> float:
    return float(np.mean(np.abs(values - np.median(values))))
