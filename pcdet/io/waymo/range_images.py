"""Turns a LiDAR's range images into points in the vehicle's frame: x forward, y left, z up."""

import math
from typing import NamedTuple

import numpy as np

from pcdet.structures.geometry import Array, transform_points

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
    """Convert one return of one LiDAR. The geometry is in float64, since a pose may be 50 km from the origin.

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
    inclinations = _inclinations(calibration, height)
    azimuths = _azimuths(calibration, width)
    level_range = values[:, 0] * np.cos(inclinations)[rows]
    in_sensor = [
        level_range * np.cos(azimuths)[columns],
        level_range * np.sin(azimuths)[columns],
        values[:, 0] * np.sin(inclinations)[rows],
    ]
    xyz = transform_points(calibration.vehicle_from_sensor, np.array(in_sensor).T)
    if pixel_poses is not None:
        in_world = _moved_by_poses(xyz, pixel_poses.reshape(-1, 6).take(pixels, axis=0))
        xyz = transform_points(np.linalg.inv(world_from_vehicle), in_world)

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


def _moved_by_poses(xyz: Array, poses: Array) -> Array:
    """Turn each of the points `[N, 3]` by its roll, then pitch, then yaw, and add its position. `poses` is `[N, 6]`."""
    angles = np.ascontiguousarray(poses[:, :3].T, float)
    moved = np.array(xyz.T, order="C")
    for angle, (first, second) in zip(angles, [(1, 2), (2, 0), (0, 1)], strict=True):
        cos = np.cos(angle)
        sin = np.sin(angle)
        moved[first], moved[second] = cos * moved[first] - sin * moved[second], sin * moved[first] + cos * moved[second]
    return moved.T + poses[:, 3:]
