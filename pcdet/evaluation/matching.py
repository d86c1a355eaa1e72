"""Pairs detections with labels, over all frames at once.

The metrics number the boxes of a whole split in one sequence. A pair is a row in each of two index arrays, so that one
call computes all overlaps, and only the greedy choice needs a compiled loop.
"""

from collections.abc import Sequence, Sized

import numpy as np

from pcdet.jit import kernel
from pcdet.structures.geometry import Array

UNMATCHED = -1


def check_frame_counts(labels: Sized, detections: Sized) -> None:
    """Raise a `ValueError` unless there are as many frames of labels as of detections."""
    if len(labels) != len(detections):
        raise ValueError(f"{len(labels)} frames of labels do not go with {len(detections)} of detections")


def frame_of_each_box(frames: Sequence[Sized]) -> Array:
    """`[N]`: each box's frame, once the frames' boxes are concatenated."""
    box_counts = [len(frame) for frame in frames]
    return np.arange(len(frames)).repeat(box_counts)


def same_frame_pairs(frames_of_a: Array, frames_of_b: Array) -> tuple[Array, Array]:
    """Pair every box of one set with every box of another set that is in the same frame.

    Args:
        frames_of_a: `[A]`, the frame of each box of the first set.
        frames_of_b: `[B]`, the same for the second set.

    Returns:
        Each pair's row in the first set and its row in the second, sorted by the first and then by the second.
    """
    b_by_frame = np.argsort(frames_of_b, kind="stable")
    sorted_frames = frames_of_b[b_by_frame]

    # The partners of each box of the first set are one run of `b_by_frame`.
    run_starts = np.searchsorted(sorted_frames, frames_of_a, "left")
    run_lengths = np.searchsorted(sorted_frames, frames_of_a, "right") - run_starts

    rows_of_a = np.arange(len(frames_of_a)).repeat(run_lengths)
    first_pairs = run_lengths.cumsum() - run_lengths
    place_in_run = np.arange(len(rows_of_a)) - first_pairs[rows_of_a]
    rows_of_b = b_by_frame[run_starts[rows_of_a] + place_in_run]
    return rows_of_a, rows_of_b


def match_greedily(pair_detections: Array, pair_labels: Array, closeness: Array, num_detections: int) -> Array:
    """Let each detection, in the order of their numbers, take the closest label that is still free.

    Args:
        pair_detections: `[P]`, the detection of each pair that may match, in rising order.
        pair_labels: `[P]`, the label of each pair.
        closeness: `[P]`, higher for a better pair: an IoU, or a negated distance.
        num_detections: How many detections there are, including those in no pair.

    Returns:
        `[num_detections]`: each detection's label, or `UNMATCHED`.
    """
    matches = np.full(num_detections, UNMATCHED)
    label_is_free = np.ones(pair_labels.max(initial=0) + 1, bool)
    _match(pair_detections, pair_labels, closeness.astype(np.float64), label_is_free, matches)
    return matches


@kernel
def _match(pair_detections: Array, pair_labels: Array, closeness: Array, label_is_free: Array, matches: Array) -> None:
    pair = 0
    while pair < len(pair_detections):
        detection = pair_detections[pair]
        best_pair = -1
        while pair < len(pair_detections) and pair_detections[pair] == detection:
            is_closer = best_pair < 0 or closeness[pair] > closeness[best_pair]
            if is_closer and label_is_free[pair_labels[pair]]:
                best_pair = pair
            pair += 1
        if best_pair >= 0:
            label = pair_labels[best_pair]
            matches[detection] = label
            label_is_free[label] = False
