"""Pairs detections with labels, over all frames at once."""

import numpy as np

from pcdet.ops.cpu.jit import kernel
from pcdet.structures.geometry import Array


def same_frame_pairs(frames_of_a: Array, frames_of_b: Array) -> tuple[Array, Array]:
    """The rows of every a with every b of its frame, sorted by a and then by b."""
    by_frame = np.argsort(frames_of_b, kind="stable")
    first, end = (np.searchsorted(frames_of_b[by_frame], frames_of_a, side) for side in ("left", "right"))
    a = np.arange(len(frames_of_a)).repeat(end - first)
    return a, by_frame[np.arange(len(a)) + (end - (end - first).cumsum())[a]]


def match_greedily(detection: Array, label: Array, closeness: Array, detections: int) -> Array:
    """Each detection's label, or -1. In the order of their numbers, they take the closest label that is free.

    The first three arguments list the allowed pairs, sorted by detection.
    """
    matched = np.full(detections, -1)
    _match(detection, label, closeness.astype(np.float64), np.ones(label.max(initial=0) + 1, bool), matched)
    return matched


@kernel
def _match(detection: Array, label: Array, closeness: Array, free: Array, matched: Array) -> None:
    pair = 0
    while pair < len(detection):
        own, best = detection[pair], -1
        while pair < len(detection) and detection[pair] == own:
            if free[label[pair]] and (best < 0 or closeness[pair] > closeness[best]):
                best = pair
            pair += 1
        if best >= 0:
            matched[own], free[label[best]] = label[best], False
