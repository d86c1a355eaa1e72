"""What the readers of Waymo's two releases share: the form of a converted frame."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.datasets.sequences.infos import RecordedFrame
from pcdet.io.waymo.messages import CLASSES
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

NANOSECONDS_PER_TICK = 1000  # Waymo's timestamps are in microseconds


class StoredLabel(NamedTuple):
    """A label as both releases have it. Its box is in the vehicle's frame, but its velocity is in the world's."""

    kind: int  # a position in `CLASSES`
    box: Sequence[float]
    speed: Sequence[float]  # along x and y
    num_points: int
    difficulty: int
    track_id: str


def scan_name(frame_number: int) -> str:
    """The file of a frame's points, as OpenPCDet names it."""
    return f"{frame_number:04}.npy"


def save_points(folder: Path, frame_number: int, parts: Sequence[Array]) -> None:
    """Store the points `[N, 6]` of a frame's range images as one scan."""
    if not parts:
        raise ValueError(f"frame {frame_number} has no range image")
    np.save(folder / scan_name(frame_number), np.concatenate(parts))


def recorded_frame(frame_number: int, timestamp: int, pose: Array, labels: Sequence[StoredLabel]) -> RecordedFrame:
    """Put a frame together. Objects of unknown type are dropped."""
    labels = [label for label in labels if 0 < label.kind < len(CLASSES)]
    boxes = np.array([label.box for label in labels], float).reshape(-1, 7)
    velocities = np.array([label.speed for label in labels], float).reshape(-1, 2) @ pose[:2, :2]
    objects = Boxes(
        np.column_stack([boxes, velocities]),
        names=np.array([CLASSES[label.kind] for label in labels], str),
        num_points=np.array([label.num_points for label in labels], np.int32),
        difficulties=np.array([label.difficulty for label in labels], np.int8),
        track_ids=np.array([label.track_id for label in labels], str),
    )
    return RecordedFrame(scan_name(frame_number), timestamp * NANOSECONDS_PER_TICK, pose, objects)
