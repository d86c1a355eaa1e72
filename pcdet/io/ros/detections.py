"""Detections as the fields of ROS 2 messages, in nested dictionaries that any ROS library can fill a message from."""

import colorsys
import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from pcdet.io.ros.clouds import NANOSECONDS
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

Fields = dict[str, Any]

# The constants of visualization_msgs/Marker.
_CUBE = 1
_TEXT = 9
_DELETE_ALL = 3

_TEXT_HEIGHT = 0.6  # metres
_GOLDEN_RATIO = 0.618  # steps of this around the colour wheel keep neighbouring ids apart


class _Object(NamedTuple):
    name: str
    score: float
    track_id: str
    pose: Fields
    size: Fields


def detections_message(objects: "Boxes[Array] | NamedTuple", frame_id: str, stamp: int) -> Fields:
    """Spell detections as a `vision_msgs/Detection3DArray` of version 4, as in ROS 2 Humble and later.

    Args:
        objects: A `Prediction`, `Tracks`, or `Boxes` with `names` and `scores`. A track's id becomes the `id`.
        frame_id: That of the cloud.
        stamp: The cloud's time, in nanoseconds.

    Returns:
        The message's fields, for `rosidl_runtime_py.set_message_fields`.
    """
    header = header_fields(frame_id, stamp)
    detections = []
    for found in _each(objects):
        result = {"hypothesis": {"class_id": found.name, "score": found.score}, "pose": {"pose": found.pose}}
        box = {"center": found.pose, "size": found.size}
        detections.append({"header": header, "results": [result], "bbox": box, "id": found.track_id})
    return {"header": header, "detections": detections}


def markers_message(objects: "Boxes[Array] | NamedTuple", frame_id: str, stamp: int) -> Fields:
    """Spell detections as a `visualization_msgs/MarkerArray`, for RViz or Foxglove.

    Args:
        objects: As for `detections_message`. Each gets a box and a caption, coloured by its track or else its class.
        frame_id: That of the cloud.
        stamp: The cloud's time, in nanoseconds.

    Returns:
        The message's fields. Its first marker deletes those of the cloud before.
    """
    header = header_fields(frame_id, stamp)
    markers: list[Fields] = [{"header": header, "action": _DELETE_ALL}]
    for number, found in enumerate(_each(objects)):
        shade = int(found.track_id) if found.track_id.isdecimal() else zlib.crc32(found.name.encode()) % 1000
        colour = dict(zip("rgb", colorsys.hsv_to_rgb(shade * _GOLDEN_RATIO % 1, 0.75, 1.0), strict=True))
        box = {"ns": "boxes", "type": _CUBE, "pose": found.pose, "scale": found.size, "color": colour | {"a": 0.4}}

        centre = found.pose["position"]
        above = centre | {"z": centre["z"] + (found.size["z"] + _TEXT_HEIGHT) / 2}
        text = " ".join(filter(None, [found.name, found.track_id, f"{found.score:.2f}"]))
        caption = {"ns": "captions", "type": _TEXT, "pose": found.pose | {"position": above}, "text": text}
        caption |= {"scale": {"z": _TEXT_HEIGHT}, "color": colour | {"a": 1.0}}
        markers += [{"header": header, "id": number, **marker} for marker in (box, caption)]
    return {"markers": markers}


def header_fields(frame_id: str, stamp: int) -> Fields:
    """A `std_msgs/Header`, for a `stamp` in nanoseconds."""
    seconds, nanoseconds = divmod(int(stamp), NANOSECONDS)
    return {"stamp": {"sec": seconds, "nanosec": nanoseconds}, "frame_id": frame_id}


def _each(objects: "Boxes[Array] | NamedTuple") -> Iterator[_Object]:
    """With Python's own numbers, since ROS refuses numpy's."""
    found = Boxes.of(objects)
    track_ids = [""] * len(found)
    if "track_ids" in found.fields:
        track_ids = found.track_ids.astype(str).tolist()
    boxes = found.boxes.astype(float).tolist()
    for name, score, track_id, box in zip(found.names.tolist(), found.scores.tolist(), track_ids, boxes, strict=True):
        x, y, z, length, width, height, heading = box[:7]
        orientation = {"x": 0.0, "y": 0.0, "z": math.sin(heading / 2), "w": math.cos(heading / 2)}
        pose = {"position": {"x": x, "y": y, "z": z}, "orientation": orientation}
        yield _Object(name, float(score), track_id, pose, {"x": length, "y": width, "z": height})
