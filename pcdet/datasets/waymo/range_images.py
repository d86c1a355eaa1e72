"""Turns a LiDAR's range images into points in the vehicle's frame: x forward, y left, z up."""

import math
from typing import NamedTuple

import numpy as np

from pcdet.jit import kernel
from pcdet.structures.geometry import Array

COLUMNS = 6  # of a point: x, y, z, intensity, elongation, and 1 inside a no-label zone or -1 outside


class LaserCalibration(NamedTuple):
    """How one of the five LiDARs is mounted.

    Attributes:
        vehicle_from_sensor: `[4, 4]`.
        inclinations: `[H]` of its beams in radians, the lowest first. Without any, they are evenly spread.
        lowest: The lower edge of that spread.
        highest: Its upper edge.
    """

    vehicle_from_sensor: Array
    inclinations: Array
    lowest: float
    highest: float


def range_image_points(
    image: Array, calibration: LaserCalibration, pixel_poses: Array | None, world_from_vehicle: Array
) -> Array:
    """Convert one return of one LiDAR. Positions are in float64, since a pose may be 50 km from the origin.

    Args:
        image: `[H, W, 4]`: range, intensity, elongation and the zone's flag. Row 0 is the highest beam.
        calibration: The LiDAR's.
        pixel_poses: `[H, W, 6]`: the vehicle's roll, pitch, yaw, x, y and z when each pixel was taken. Only the top
            LiDAR has these.
        world_from_vehicle: `[4, 4]` the frame's pose.

    Returns:
        float32 `[N, 6]`: a point for each pixel that has a range, row by row.

    Raises:
        ValueError: If the shapes do not go together.
    """
    if image.ndim != 3 or image.shape[2] != 4:
        raise ValueError(f"a range image has the shape {list(image.shape)}")
    height, width, _ = image.shape
    if pixel_poses is not None and pixel_poses.shape != (height, width, 6):
        raise ValueError(f"a range image of {height} x {width} has poses of the shape {list(pixel_poses.shape)}")

    pixels = np.flatnonzero(image[..., 0] > 0)
    rows, columns = np.divmod(pixels, max(1, width))
    values = image.reshape(-1, 4).take(pixels, axis=0)
    inclinations = np.ascontiguousarray(_inclinations(calibration, height))
    xyz = _unproject(
        values, rows, columns, inclinations, _azimuths(calibration, width), calibration.vehicle_from_sensor
    )
    if pixel_poses is not None:
        poses = pixel_poses.reshape(-1, 6).take(pixels, axis=0)
        angles = np.ascontiguousarray(poses[:, :3])
        _undo_motion(xyz, poses, np.cos(angles), np.sin(angles), np.linalg.inv(world_from_vehicle))

    points = np.empty((len(pixels), COLUMNS), np.float32)
    points[:, :3] = xyz
    points[:, 3:] = values[:, 1:]
    return points


def _inclinations(calibration: LaserCalibration, height: int) -> Array:
    """`[H]` by row."""
    if len(calibration.inclinations) == 0:
        shares = (np.arange(height) + 0.5) / height
        return (calibration.lowest + shares * (calibration.highest - calibration.lowest))[::-1]
    if len(calibration.inclinations) != height:
        raise ValueError(f"a range image has {height} rows, and its LiDAR {len(calibration.inclinations)} beams")
    return calibration.inclinations[::-1]


def _azimuths(calibration: LaserCalibration, width: int) -> Array:
    """`[W]` by column, in the sensor's frame. The image's middle looks along the vehicle's x, however it is mounted."""
    mounting_yaw = math.atan2(calibration.vehicle_from_sensor[1, 0], calibration.vehicle_from_sensor[0, 0])
    return math.pi * (1 - 2 * (np.arange(width) + 0.5) / width) - mounting_yaw


@kernel
def _unproject(
    values: Array, rows: Array, columns: Array, inclinations: Array, azimuths: Array, vehicle_from_sensor: Array
) -> Array:
    """float64 `[N, 3]` in the vehicle's frame, for pixels whose `values: [N, 4]` begin with the range."""
    level_shares = np.cos(inclinations)
    upward_shares = np.sin(inclinations)
    cos = np.cos(azimuths)
    sin = np.sin(azimuths)
    xyz = np.empty((len(values), 3))
    for point in range(len(values)):
        level_range = values[point, 0] * level_shares[rows[point]]
        x = level_range * cos[columns[point]]
        y = level_range * sin[columns[point]]
        z = values[point, 0] * upward_shares[rows[point]]
        _store_transformed(xyz, point, vehicle_from_sensor, x, y, z)
    return xyz


@kernel
def _undo_motion(xyz: Array, poses: Array, cos: Array, sin: Array, vehicle_from_world: Array) -> None:
    """Take each point to the world by its own pose, and back by the frame's. `cos` and `sin` are of its angles."""
    for point in range(len(xyz)):
        x, y, z = xyz[point]
        y, z = _turned(y, z, cos[point, 0], sin[point, 0])
        z, x = _turned(z, x, cos[point, 1], sin[point, 1])
        x, y = _turned(x, y, cos[point, 2], sin[point, 2])
        _store_transformed(
            xyz, point, vehicle_from_world, x + poses[point, 3], y + poses[point, 4], z + poses[point, 5]
        )


@kernel
def _turned(first: float, second: float, cos: float, sin: float) -> tuple[float, float]:
    return cos * first - sin * second, sin * first + cos * second


@kernel
def _store_transformed(xyz: Array, point: int, matrix: Array, x: float, y: float, z: float) -> None:
    for axis in range(3):
        xyz[point, axis] = matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 2] * z + matrix[axis, 3]
