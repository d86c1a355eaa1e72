"""Converts a segment of Waymo's first release, which is one TFRecord file with a message for each frame."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.datasets.sequences.infos import RecordedFrame
from pcdet.datasets.waymo.frames import StoredLabel, recorded_frame, save_points
from pcdet.datasets.waymo.range_images import LaserCalibration, range_image_points
from pcdet.io.documents import expecting
from pcdet.io.waymo.messages import parse
from pcdet.io.waymo.records import read_records
from pcdet.structures.geometry import Array

_MAX_IMAGE_BYTES = 256 << 20


def convert_tfrecord(path: Path, folder: Path) -> tuple[str, list[RecordedFrame]]:
    """Write each frame's points into a folder. Only one frame is in memory at a time.

    Returns:
        The segment's context name, and its frames.

    Raises:
        DataError: If the file is damaged.
    """
    context_name = ""
    frames = []
    with expecting("a segment of Waymo", path, fix="download it again"), np.errstate(all="ignore"):
        for number, record in enumerate(read_records(path)):
            frame = parse("Frame", record)
            context_name = frame.context.name
            pose = _transform(frame.pose)
            save_points(folder, number, list(_points(frame, pose)))
            frames.append(recorded_frame(number, frame.timestamp, pose, [_label(label) for label in frame.labels]))
        if not frames:
            raise ValueError("it has no frames")
    return context_name, frames


def _points(frame: Any, pose: Array) -> Iterator[Array]:
    """Those of each LiDAR in the order of their numbers, the first return before the second."""
    calibrations = {message.name: _calibration(message) for message in frame.context.calibrations}
    for laser in sorted(frame.lasers, key=lambda laser: laser.name):
        pixel_poses = None
        if laser.first_return.pixel_poses:  # they serve the second return too
            pixel_poses = _matrix(laser.first_return.pixel_poses)
        for one_return in (laser.first_return, laser.second_return):
            if one_return.image:
                yield range_image_points(_matrix(one_return.image), calibrations[laser.name], pixel_poses, pose)


def _calibration(message: Any) -> LaserCalibration:
    inclinations = np.array(list(message.inclinations))
    return LaserCalibration(_transform(message.extrinsic), inclinations, message.lowest, message.highest)


def _transform(message: Any) -> Array:
    return np.array(list(message.values)).reshape(4, 4)


def _matrix(compressed: bytes) -> Array:
    from zlib_ng import zlib_ng  # with zlib, this would take half of the conversion's time

    try:
        content = zlib_ng.decompressobj().decompress(compressed, _MAX_IMAGE_BYTES)
    except zlib_ng.error:  # type: ignore[misc]  # its stubs call this an instance
        raise ValueError("a range image is damaged") from None
    matrix = parse("Matrix", content)
    return np.frombuffer(matrix.values, "<f4").reshape(list(matrix.shape.sizes))


def _label(label: Any) -> StoredLabel:
    box = label.box
    return StoredLabel(
        kind=label.type,
        box=(box.x, box.y, box.z, box.length, box.width, box.height, box.heading),
        speed=(label.motion.speed_x, label.motion.speed_y),
        num_points=label.num_points,
        difficulty=label.difficulty,
        track_id=label.track_id,
    )
