"""Point clouds from ROS messages, whether `rclpy`, `rospy` or `rosbags` made the objects."""

from pathlib import Path
from typing import Any

import numpy as np

from pcdet.errors import DataError
from pcdet.io.scans.cloud import Cloud, FieldNames, as_cloud
from pcdet.structures.geometry import Array

NANOSECONDS = 10**9

_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 8: "f8"}  # by a field's `datatype`
_LIVOX_FIELDS = {"x": "f4", "y": "f4", "z": "f4", "reflectivity": "u1", "tag": "u1", "line": "u1", "offset_time": "u4"}


def cloud_from_message(message: Any, fields: FieldNames | None = None, path: Path | None = None) -> Cloud:
    """Decode a `sensor_msgs/PointCloud2`, or Livox's `CustomMsg`.

    Args:
        message: The message, from any ROS library.
        fields: Other fields for x, y, z or a feature, as in `{"intensity": "reflectivity"}`.
        path: Its recording, for messages.

    Returns:
        The points that are returns, in the frame of the message's header. Those that are not finite or lie exactly at
        the sensor are left out. Intensities are as the driver gave them.

    Raises:
        DataError: If the layout does not fit the data, or a coordinate is missing.
    """
    if hasattr(message, "timebase"):
        stored = {
            name: np.array([getattr(point, name) for point in message.points], kind)
            for name, kind in _LIVOX_FIELDS.items()
        }
    elif message.height * message.width == 0:  # it may have no fields either
        return Cloud(np.zeros((0, 3), np.float32), {})
    else:
        stored = _fields_of(message, path)

    cloud = as_cloud(stored, path, fields or {})
    is_return = np.isfinite(cloud.xyz).all(axis=1) & (cloud.xyz != 0).any(axis=1)
    return Cloud(cloud.xyz[is_return], {name: values[is_return] for name, values in cloud.fields.items()})


def _fields_of(message: Any, path: Path | None) -> dict[str, Array]:
    """`[height * width]` values for each field that has one number a point."""
    data = np.frombuffer(message.data, np.uint8)
    row_bytes = message.width * message.point_step
    row_step = message.row_step
    if len(data) == message.height * row_bytes:  # some drivers leave it at 0
        row_step = row_bytes
    if row_step < row_bytes or len(data) < (message.height - 1) * row_step + row_bytes:
        layout = f"{message.height} x {message.width} points of {message.point_step} bytes"
        raise _malformed(f"it has {len(data):,} bytes for {layout}, in rows of {message.row_step:,}", path)

    stored = {}
    for field in message.fields:
        if field.count > 1 or field.datatype not in _TYPES:
            continue
        kind = np.dtype(_TYPES[field.datatype])
        if field.offset + kind.itemsize > message.point_step:
            raise _malformed(f"its field {field.name:.60} ends beyond a point's {message.point_step} bytes", path)
        values: Array = np.ndarray(
            (message.height, message.width),
            kind.newbyteorder(">" if message.is_bigendian else "<"),
            data,
            field.offset,
            (row_step, message.point_step),
        )
        stored[field.name] = values.astype(kind).reshape(-1)
    return stored


def _malformed(detail: str, path: Path | None) -> DataError:
    return DataError(f"a PointCloud2 is malformed: {detail}", path=path, fix="correct the node that published it")


def stamp_of(message: Any) -> int:
    """The time in a ROS 2 or `rosbags` message's header, in nanoseconds. It may count from the sensor's power-on."""
    stamp = message.header.stamp
    return int(stamp.sec) * NANOSECONDS + int(stamp.nanosec)
