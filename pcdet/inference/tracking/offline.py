"""Improves tracks with hindsight, for pre-labelling."""

import math

import numpy as np

from pcdet.inference.tracking.recording import DetectedRecording, follow
from pcdet.inference.tracking.tracker import Thresholds, reaches, thresholds_of
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array, headings, wrap_angle

_FEWEST_DETECTIONS = 3  # of a track that is kept


def track_offline(recording: DetectedRecording, score_threshold: Thresholds) -> Boxes[Array]:
    """Track, then judge each track as a whole, fill its gaps, and give it one size and one way of facing.

    Returns:
        Boxes with the field `track_ids`, sorted by `frames`. In a gap, fields of floats are interpolated, and the
        others are those of the detection before it.
    """
    followed = follow(recording, score_threshold).replace(is_trusted=None)
    if len(followed) == 0:
        return followed
    poses = recording.poses
    if poses is None:
        poses = np.tile(np.eye(4), (len(recording.times), 1, 1))

    by_track = _moved(followed, poses)[np.argsort(followed.track_ids, kind="stable")]
    _, starts, lengths = np.unique(by_track.track_ids, return_index=True, return_counts=True)
    mean_scores = np.add.reduceat(by_track.scores.astype(float), starts) / lengths
    is_kept = reaches(mean_scores, thresholds_of(by_track.names[starts], score_threshold))
    is_kept &= lengths >= min(_FEWEST_DETECTIONS, len(recording.times))

    tracks = [by_track[:0]]
    for start, length in zip(starts[is_kept], lengths[is_kept], strict=True):
        tracks.append(_without_gaps(_steadied(by_track[start : start + length]), recording.times))
    objects = _moved(Boxes.concatenate(tracks), np.linalg.inv(poses))
    return objects[np.argsort(objects.frames, kind="stable")]


def _moved(objects: Boxes[Array], motions: Array) -> Boxes[Array]:
    """Apply to each box the motion `[F, 4, 4]` of its frame."""
    motions = motions[objects.frames]
    boxes = objects.boxes.astype(float)
    boxes[:, :3] = np.einsum("nij,nj->ni", motions[:, :3, :3], boxes[:, :3]) + motions[:, :3, 3]
    boxes[:, 6] = wrap_angle(boxes[:, 6] + headings(motions))
    if boxes.shape[1] > 7:
        boxes[:, 7:] = np.einsum("nij,nj->ni", motions[:, :2, :2], boxes[:, 7:])
    return objects.replace(boxes=boxes)


def _steadied(track: Boxes[Array]) -> Boxes[Array]:
    """With the median size of the better half of its detections, and without flips of the heading."""
    boxes = track.boxes.copy()
    is_better = track.scores >= np.median(track.scores)
    boxes[:, 3:6] = np.median(boxes[is_better, 3:6], axis=0)

    axis = np.unwrap(boxes[:, 6], period=math.pi)
    if np.cos(axis - boxes[:, 6]).sum() < 0:  # most detections face the other way
        axis += math.pi
    boxes[:, 6] = axis
    return track.replace(boxes=boxes)


def _without_gaps(track: Boxes[Array], times: Array) -> Boxes[Array]:
    frames = np.arange(track.frames[0], track.frames[-1] + 1)
    position = np.interp(times[frames], times[track.frames], np.arange(len(track)))
    before = position.astype(int)
    after = np.ceil(position).astype(int)

    def between(values: Array) -> Array:
        if values.dtype.kind != "f":
            return values[before]
        share = (position - before).reshape(-1, *[1] * (values.ndim - 1))
        return (values[before] + share * (values[after] - values[before])).astype(values.dtype)

    return track.map(between).replace(frames=frames)
