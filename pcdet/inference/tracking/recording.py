"""Tracks the stored detections of a whole recording."""

import itertools
from typing import NamedTuple

import numpy as np

from pcdet.inference.tracking.tracker import Thresholds, Tracker
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array


class DetectedRecording(NamedTuple):
    """What a detector found in F scans.

    Attributes:
        objects: In metres, in each scan's frame, sorted by the field `frames`, which counts the scans from 0. They have
            `names` and `scores`, and may have further fields.
        times: `[F]` seconds, rising.
        poses: `[F, 4, 4]` from each scan's frame to a fixed one, if they are known.
    """

    objects: Boxes[Array]
    times: Array
    poses: Array | None = None

    def by_frame(self, objects: Boxes[Array]) -> list[Boxes[Array]]:
        """Split boxes of this recording, which are sorted by `frames`, into F parts."""
        starts = np.searchsorted(objects.frames, np.arange(len(self.times) + 1))
        return [objects[start:end] for start, end in itertools.pairwise(starts)]


def follow(recording: DetectedRecording, score_threshold: Thresholds) -> Boxes[Array]:
    """Run a `Tracker` over the scans.

    Returns:
        The detections that are in any track, with the fields `track_ids`, and `is_trusted` for those that it showed.
    """
    tracker = Tracker(score_threshold)
    track_ids = np.zeros(len(recording.objects), np.int64)
    is_trusted = np.zeros(len(recording.objects), bool)
    first_row = 0
    for frame, found in enumerate(recording.by_frame(recording.objects)):
        pose = None if recording.poses is None else recording.poses[frame]
        tracks, trusted = tracker._follow(found.boxes, found.names, found.scores, recording.times[frame], pose)
        track_ids[first_row + tracks.rows] = tracks.track_ids
        is_trusted[first_row + tracks.rows] = trusted
        first_row += len(found)
    return recording.objects.replace(track_ids=track_ids, is_trusted=is_trusted)[track_ids > 0]


def track_online(recording: DetectedRecording, score_threshold: Thresholds) -> Boxes[Array]:
    """The detections that a `Tracker` shows, with the field `track_ids`."""
    followed = follow(recording, score_threshold)
    return followed[followed.is_trusted].replace(is_trusted=None)
