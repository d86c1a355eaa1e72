"""Puts a detector's scores on a common scale, without labels.

A real object is detected in scan after scan, and a false one comes and goes. So a score is replaced by the share of the
detections with about that score which last. Only the order of the scores matters.
"""

from collections.abc import Sequence

import numpy as np

from pcdet.inference.tracking.recording import DetectedRecording, follow
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

THRESHOLD = 0.5  # on the common scale: as likely to last as not

_LASTING = 8  # scans in a row
_MOST_BINS = 20
_FEWEST_IN_A_BIN = 10


def calibrated(recordings: Sequence[DetectedRecording]) -> list[DetectedRecording]:
    """Replace the `scores` of each class by shares from 0 to 1, which are counted over all the recordings."""
    lasts = np.concatenate([_lasts(recording) for recording in recordings])
    names = np.concatenate([recording.objects.names for recording in recordings])
    scores = np.concatenate([recording.objects.scores for recording in recordings])
    shares = np.zeros(len(scores))
    for name in np.unique(names):
        rows = np.flatnonzero(names == name)
        shares[rows] = _shares_that_last(scores[rows], lasts[rows])

    parts = np.split(shares, np.cumsum([len(recording.objects) for recording in recordings])[:-1])
    return [
        recording._replace(objects=recording.objects.replace(scores=part))
        for recording, part in zip(recordings, parts, strict=True)
    ]


def _lasts(recording: DetectedRecording) -> Array:
    """`[N]`: whether a detection is one of an unbroken run, when all are tracked whatever their scores."""
    objects = recording.objects
    all_strong = Boxes(objects.boxes, frames=objects.frames, names=objects.names, scores=np.ones(len(objects)))
    followed = follow(recording._replace(objects=all_strong), 0)

    order = np.argsort(followed.track_ids, kind="stable")
    starts_a_run = np.ones(len(order), bool)
    starts_a_run[1:] = (np.diff(followed.track_ids[order]) != 0) | (np.diff(followed.frames[order]) != 1)
    runs = np.cumsum(starts_a_run)
    lasts = np.zeros(len(order), bool)
    lasts[order] = np.bincount(runs)[runs] >= min(_LASTING, len(recording.times) // 2)
    return lasts


def _shares_that_last(scores: Array, lasts: Array) -> Array:
    """Bins of equal counts give a curve over the ranks, which is made to rise. Equal scores stay equal."""
    ordered = np.sort(scores)
    ranks = (np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")) / 2
    num_bins = min(_MOST_BINS, max(1, len(scores) // _FEWEST_IN_A_BIN))
    _, bins, counts = np.unique(ranks * num_bins // len(scores), return_inverse=True, return_counts=True)
    shares = np.bincount(bins, lasts) / counts
    from_below = np.maximum.accumulate(shares)
    from_above = np.minimum.accumulate(shares[::-1])[::-1]
    return np.interp(ranks, np.bincount(bins, ranks) / counts, (from_below + from_above) / 2)
