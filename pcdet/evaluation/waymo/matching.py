"""Waymo's matching: at each score cut-off, the one-to-one assignment with the largest sum of IoUs.

Lowering the cut-off only adds detections. A best assignment stays best, but for one alternating path that begins at the
new detection: it takes a label, whose detection takes another, and so on. So one pass serves all 101 cut-offs.
"""

import numpy as np

from pcdet.jit import kernel
from pcdet.structures.geometry import Array

_NONE = -1


@kernel
def assignment_changes(
    order: Array, first_pairs: Array, pair_labels: Array, pair_detections: Array, weights: Array, num_labels: int
) -> tuple[Array, Array, Array]:
    """Add detections one by one, and record each change of the assignment.

    Args:
        order: The detections that are in a pair, the best first.
        first_pairs: `[detections + 1]` each one's first pair.
        pair_labels: `[P]` the label of each pair that may match. The pairs are sorted by their detections.
        pair_detections: `[P]`.
        weights: `[P]` positive integers.
        num_labels: How many labels there are.

    Returns:
        For each of K changes: the pair, 1 if it is matched or -1 if it is undone, and the detection that caused that.
    """
    pair_of_label = np.full(num_labels, _NONE, np.int32)
    pair_of_detection = np.full(len(first_pairs) - 1, _NONE, np.int32)
    # For the labels that the search from one detection has reached: the best gain on taking it, and the pair for that.
    reached_from = np.full(num_labels, _NONE, np.int32)
    gains = np.zeros(num_labels, np.int64)
    taken_by = np.zeros(num_labels, np.int32)
    changes = []

    for newcomer in order:
        best_gain = 0
        last_label = _NONE
        waiting = [(np.int64(newcomer), np.int64(0))]  # detections that look for a label, with the gain so far
        position = 0
        while position < len(waiting):
            detection, gain_so_far = waiting[position]
            position += 1
            for pair in range(first_pairs[detection], first_pairs[detection + 1]):
                label = pair_labels[pair]
                gain = gain_so_far + weights[pair]
                if pair == pair_of_label[label] or (reached_from[label] == newcomer and gain <= gains[label]):
                    continue
                reached_from[label] = newcomer
                gains[label] = gain
                taken_by[label] = pair
                if pair_of_label[label] != _NONE:  # the path may end here too, with that detection unmatched
                    gain -= weights[pair_of_label[label]]
                    waiting.append((np.int64(pair_detections[pair_of_label[label]]), gain))
                if gain > best_gain:
                    best_gain = gain
                    last_label = label

        label = last_label
        if label != _NONE and pair_of_label[label] != _NONE:
            changes.append((np.int32(pair_of_label[label]), np.int32(-1), np.int32(newcomer)))
            pair_of_detection[pair_detections[pair_of_label[label]]] = _NONE
        while label != _NONE:
            pair = taken_by[label]
            given_up = pair_of_detection[pair_detections[pair]]
            pair_of_label[label] = pair
            pair_of_detection[pair_detections[pair]] = pair
            changes.append((np.int32(pair), np.int32(1), np.int32(newcomer)))
            label = _NONE
            if given_up != _NONE:
                changes.append((np.int32(given_up), np.int32(-1), np.int32(newcomer)))
                label = pair_labels[given_up]

    table = np.empty((3, len(changes)), np.int32)
    for column, change in enumerate(changes):
        table[0, column], table[1, column], table[2, column] = change
    return table[0], table[1], table[2]
