"""The KITTI benchmark's matching of detections with labels, over all frames at once.

Labels and detections are numbered across frames. Only pairs that overlap enough take part, sorted by label and
then by detection, which is the order in which the benchmark visits them.
"""

import numpy as np

from pcdet.ops.cpu.jit import kernel
from pcdet.structures.geometry import Array

RECALL_STEPS = 40


@kernel
def matched_scores(
    labels: Array, detections: Array, label_counts: Array, detection_counts: Array, scores: Array
) -> Array:
    """The scores of the true positives when each label takes its highest-scoring free detection."""
    taken, found, total, pair = np.zeros(len(scores), np.bool_), np.empty(len(labels)), 0, 0
    while pair < len(labels):
        label, best = labels[pair], -1
        while pair < len(labels) and labels[pair] == label:
            detection = detections[pair]
            if not taken[detection] and (best < 0 or scores[detection] > scores[best]):
                best = detection
            pair += 1
        if best >= 0:
            taken[best] = True
            if label_counts[label] and detection_counts[best]:
                found[total] = scores[best]
                total += 1
    return found[:total]


@kernel
def score_thresholds(descending: Array, labels: int) -> Array:
    """The scores nearest to recalls of 0, 1/40, 2/40 and so on. Each true positive serves at most one."""
    thresholds, total, wanted = np.empty(RECALL_STEPS + 1), 0, 0.0
    for rank in range(len(descending)):
        next_is_nearer = (rank + 2) / labels - wanted < wanted - (rank + 1) / labels
        if total <= RECALL_STEPS and (rank == len(descending) - 1 or not next_is_nearer):
            thresholds[total] = descending[rank]
            total += 1
            wanted += 1 / RECALL_STEPS
    return thresholds[:total]


@kernel
def tally(
    labels: Array,
    detections: Array,
    overlaps: Array,
    similarities: Array,
    label_counts: Array,
    detection_counts: Array,
    free: Array,
) -> tuple[int, float]:
    """Each label takes the `free` detection that overlaps it most, and one that does not count only as a last resort.

    Returns the true positives and the sum of their similarities. `free` keeps the detections left over.
    """
    hits, similarity, pair = 0, 0.0, 0
    while pair < len(labels):
        label, best, best_overlap = labels[pair], -1, -1.0
        while pair < len(labels) and labels[pair] == label:
            overlap = overlaps[pair] if detection_counts[detections[pair]] else 0.0
            if free[detections[pair]] and overlap > best_overlap:
                best, best_overlap = pair, overlap
            pair += 1
        if best >= 0:
            free[detections[best]] = False
            if label_counts[label] and detection_counts[detections[best]]:
                hits += 1
                similarity += similarities[best]
    return hits, similarity
