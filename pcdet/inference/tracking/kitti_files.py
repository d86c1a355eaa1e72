"""KITTI's tracking files, one for each sequence, as recordings."""

import math
from pathlib import Path

import numpy as np

from pcdet.errors import DataError
from pcdet.inference.tracking.recording import DetectedRecording
from pcdet.io.atomic import write_bytes
from pcdet.io.kitti_labels import DONT_CARE, KittiObjects, format_objects
from pcdet.io.kitti_tracking import read_sequence
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array, wrap_angle


def read_kitti_recording(path: Path, period: float) -> DetectedRecording:
    """Read a sequence's detections. No calibration is needed: the camera's axes are renamed, so that z is up.

    The boxes have the field `stored`, with each line's numbers. Any track ids in the file are passed over.

    Raises:
        DataError: If the file is malformed.
    """
    frames, objects = read_sequence(path)
    order = np.argsort(frames, kind="stable")
    order = order[objects.names[order] != DONT_CARE]
    frames = frames[order]
    objects = objects[order]
    if (objects.dimensions <= 0).any():
        raise DataError("a detection has no size in 3D", path=path, fix="give the results of a 3D detector")

    right, down, ahead = objects.location.T
    length, height, width = objects.dimensions.T
    heading = -math.pi / 2 - objects.rotation_y
    boxes = np.column_stack([ahead, -right, height / 2 - down, length, width, height, heading])
    found = Boxes(boxes, frames=frames, names=objects.names, scores=objects.score, stored=objects.values)
    return DetectedRecording(found, period * np.arange(frames.max(initial=-1) + 1))


def write_kitti_tracks(path: Path, tracked: Boxes[Array]) -> None:
    """Write boxes of `read_kitti_recording` that have got `track_ids`. Their image boxes and scores are the stored."""
    x, y, z, length, width, height, heading = tracked.boxes.T
    fields = KittiObjects(tracked.names, tracked.stored).fields()
    rotation_y = wrap_angle(-math.pi / 2 - heading)
    fields["alpha"] = _following(fields["alpha"], rotation_y - np.arctan2(-y, x), rotation_y - fields["rotation_y"])
    fields["location"] = np.column_stack([-y, height / 2 - z, x])
    fields["dimensions"] = np.column_stack([length, height, width])
    fields["rotation_y"] = rotation_y
    lines = format_objects(KittiObjects.from_fields(**fields), scored=True).splitlines(keepends=True)
    numbered = zip(tracked.frames.tolist(), tracked.track_ids.tolist(), lines, strict=True)
    write_bytes(path, "".join(f"{frame} {track_id} {line}" for frame, track_id, line in numbered).encode())


def _following(stored_alpha: Array, alpha: Array, turn: Array) -> Array:
    """The observation angles: the stored ones, unless a box was turned."""
    return np.where(np.abs(wrap_angle(turn)) < 1e-6, stored_alpha, wrap_angle(alpha))
