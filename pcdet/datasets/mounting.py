"""A sensor's unit and tilt: the way between its files' coordinates and a level frame in metres."""

from typing import NamedTuple

import numpy as np

from pcdet.structures.geometry import Array, map_headings, rotation_from_angles

_MIN_UPRIGHTNESS = 0.05  # the cosine between the sensor's z axis and the vertical, either way


class Mounting(NamedTuple):
    """`SCANS.SCALE` and `SCANS.ROTATION`.

    Objects stand on the ground, so a box is upright in the level frame. Its heading in the files is where its length
    points when seen along the sensor's z axis. That holds for a tool that tilts its boxes, and can be undone exactly.

    Attributes:
        scale: The metres in one of the files' units.
        rotation: Roll, pitch and yaw in radians.
    """

    scale: float = 1.0
    rotation: tuple[float, float, float] = (0.0, 0.0, 0.0)

    @property
    def level_from_sensor(self) -> Array:
        """The rotation as a matrix `[3, 3]`."""
        return rotation_from_angles(*self.rotation)

    def level_points(self, xyz: Array) -> Array:
        """Bring points `[N, 3]` from a file into the level frame, in metres."""
        if self == Mounting():
            return xyz
        return xyz @ (self.scale * self.level_from_sensor).T

    def tilted_points(self, xyz: Array) -> Array:
        """Turn points `[N, 3]` of the level frame back into the sensor's. They stay in metres."""
        if not any(self.rotation):
            return xyz
        return xyz @ self.level_from_sensor.astype(xyz.dtype)

    def level_boxes(self, boxes: Array) -> Array:
        """Turn boxes `[M, 7]`, which are in metres already, into the level frame."""
        if not any(self.rotation):
            return boxes
        centres = boxes[:, :3] @ self.level_from_sensor.T
        headings = map_headings(np.linalg.inv(self._sensor_from_level_xy), boxes[:, 6])
        return np.column_stack([centres, boxes[:, 3:6], headings])

    def stored_boxes(self, boxes: Array) -> Array:
        """Bring boxes `[M, 7 or 9]` from the level frame into the files' coordinates, in the files' unit."""
        if self == Mounting():
            return boxes
        stored = boxes.astype(float)
        stored[:, :3] = self.tilted_points(stored[:, :3]) / self.scale
        stored[:, 3:6] /= self.scale
        stored[:, 6] = map_headings(self._sensor_from_level_xy, stored[:, 6])
        if stored.shape[1] > 7:
            stored[:, 7:9] = stored[:, 7:9] @ self._sensor_from_level_xy.T / self.scale
        return stored

    @property
    def _sensor_from_level_xy(self) -> Array:
        return self.level_from_sensor.T[:2, :2]


def check_rotation(angles: tuple[float, float, float]) -> tuple[float, float, float]:
    """Refuse a sensor that lies on its side: seen along its z axis, all objects would face the same way."""
    if abs(rotation_from_angles(*angles)[2, 2]) < _MIN_UPRIGHTNESS:
        raise ValueError("the sensor's z axis would be level, so that headings about it mean nothing")
    return angles
