"""Writes a ROS 2 bag, from messages that are given as nested dictionaries."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.errors import PcdetError, import_extra
from pcdet.io.ros.detections import Fields
from pcdet.io.ros.recordings import message_types

_METADATA_VERSION = 8  # the older of the two that `rosbags` writes
_VISION_MESSAGES = {
    "ObjectHypothesis": "string class_id\nfloat64 score",
    "ObjectHypothesisWithPose": "ObjectHypothesis hypothesis\ngeometry_msgs/PoseWithCovariance pose",
    "BoundingBox3D": "geometry_msgs/Pose center\ngeometry_msgs/Vector3 size",
    "Detection3D": "std_msgs/Header header\nObjectHypothesisWithPose[] results\nBoundingBox3D bbox\nstring id",
    "Detection3DArray": "std_msgs/Header header\nDetection3D[] detections",
}
_ZEROS = {"string": "", "bool": False, "float32": 0.0, "float64": 0.0}  # and 0 for the integers


class BagWriter:
    """A new bag, which is complete after `close`.

    Args:
        folder: The bag's.
        topics: The message type of each topic: a standard one, or `vision_msgs/msg/Detection3DArray`.

    Raises:
        PcdetError: If the folder exists.
    """

    def __init__(self, folder: Path, topics: Mapping[str, str]) -> None:
        rosbag2 = import_extra("rosbags.rosbag2", "ros", "writing a bag")
        if folder.exists():
            raise PcdetError(
                "a bag needs a folder of its own, and this exists", path=folder, fix="choose another --out"
            )
        self._types = message_types("vision_msgs", _VISION_MESSAGES)
        self._writer = rosbag2.Writer(folder, version=_METADATA_VERSION)
        try:
            self._writer.open()
        except OSError as error:
            raise PcdetError(f"cannot write ({error.strerror})", path=folder, fix="choose another --out") from error
        self._connections = {
            topic: self._writer.add_connection(topic, kind, typestore=self._types) for topic, kind in topics.items()
        }

    def write(self, topic: str, fields: Fields, recorded_at: int) -> None:
        """Add a message, with its time of recording in nanoseconds."""
        connection = self._connections[topic]
        message = self._message(connection.msgtype, fields)
        self._writer.write(connection, recorded_at, self._types.serialize_cdr(message, connection.msgtype))

    def close(self) -> None:
        """Write the bag's index and metadata."""
        self._writer.close()

    def _message(self, kind: str, given: Fields) -> Any:
        """A message of `rosbags`, whose classes have no defaults. Fields that are not given are zero, as in ROS."""
        _, fields = self._types.fielddefs[kind]
        return self._types.types[kind](**{name: self._value(node, given.get(name)) for name, node in fields})

    def _value(self, node: tuple[Any, Any], given: Any) -> Any:
        shape, detail = node
        if shape.name == "BASE":
            return _ZEROS.get(detail[0], 0) if given is None else given
        if shape.name == "NAME":
            return self._message(detail, given or {})
        element, length = detail
        if element[0].name == "NAME":
            return [self._value(element, item) for item in given or []]
        if given is not None:
            return given
        return np.zeros(length if shape.name == "ARRAY" else 0, element[1][0])
