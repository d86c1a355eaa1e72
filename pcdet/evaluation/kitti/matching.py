"""The KITTI benchmark's matching of detections with labels, over all frames at once.

Labels and detections are numbered across frames. Only pairs that overlap enough take part, sorted by label and
then by detection, which is the order in which the benchmark visits them.

The benchmark matches in two rounds. The first finds the scores at which recall reaches each of its steps. The second
matches again at each of those scores, and counts the true and false positives. In both, a box that is not *valid* at
the level of difficulty can still be matched: it then uses up its partner, and the pair is neither right nor wrong.
"""

import numpy as np

from pcdet.jit import kernel
from pcdet.structures.geometry import Array

RECALL_STEPS = 40


@kernel
def true_positive_scores(
    pair_labels: Array, pair_detections: Array, label_is_valid: Array, detection_is_valid: Array, scores: Array
) -> Array:
    """The first round: each label takes its highest-scoring free detection.

    Args:
        pair_labels: `[P]`, the label of each pair.
        pair_detections: `[P]`, the detection of each pair.
        label_is_valid: `[labels]` bool.
        detection_is_valid: `[detections]` bool.
        scores: `[detections]`.

    Returns:
        The scores of the true positives.
    """
    is_taken = np.zeros(len(scores), np.bool_)
    matched_scores = np.empty(len(pair_labels))
    count = 0
    pair = 0
    while pair < len(pair_labels):
        label = pair_labels[pair]
        best = -1
        while pair < len(pair_labels) and pair_labels[pair] == label:
            detection = pair_detections[pair]
            scores_higher = best < 0 or scores[detection] > scores[best]
            if scores_higher and not is_taken[detection]:
                best = detection
            pair += 1
        if best >= 0:
            is_taken[best] = True
            if label_is_valid[label] and detection_is_valid[best]:
                matched_scores[count] = scores[best]
                count += 1
    return matched_scores[:count]


@kernel
def score_thresholds(descending_scores: Array, num_labels: int) -> Array:
    """The scores nearest to recalls of 0, 1/40, 2/40 and so on. Each true positive serves at most one.

    Args:
        descending_scores: Those of the true positives, highest first.
        num_labels: How many valid labels there are.
    """
    thresholds = np.empty(RECALL_STEPS + 1)
    count = 0
    wanted_recall = 0.0
    for rank in range(len(descending_scores)):
        recall = (rank + 1) / num_labels
        next_recall = (rank + 2) / num_labels
        next_is_nearer = next_recall - wanted_recall < wanted_recall - recall
        is_last = rank == len(descending_scores) - 1
        if count <= RECALL_STEPS and (is_last or not next_is_nearer):
            thresholds[count] = descending_scores[rank]
            count += 1
            wanted_recall += 1 / RECALL_STEPS
    return thresholds[:count]


@kernel
def count_true_positives(
    pair_labels: Array,
    pair_detections: Array,
    overlaps: Array,
    similarities: Array,
    label_is_valid: Array,
    detection_is_valid: Array,
    is_free: Array,
) -> tuple[int, float]:
    """The second round: each label takes the free detection that overlaps it most; an invalid one as a last resort.

    Args:
        pair_labels: `[P]`, the label of each pair.
        pair_detections: `[P]`, the detection of each pair.
        overlaps: `[P]`, each pair's IoU.
        similarities: `[P]`, how well each pair's orientations agree, from 0 to 1.
        label_is_valid: `[labels]` bool.
        detection_is_valid: `[detections]` bool.
        is_free: `[detections]` bool, those that reach the score threshold. The matched ones are cleared in place.

    Returns:
        The number of true positives, and the sum of their similarities.
    """
    true_positives = 0
    similarity = 0.0
    pair = 0
    while pair < len(pair_labels):
        label = pair_labels[pair]
        best_pair = -1
        best_overlap = -1.0
        while pair < len(pair_labels) and pair_labels[pair] == label:
            detection = pair_detections[pair]
            overlap = 0.0
            if detection_is_valid[detection]:
                overlap = overlaps[pair]
            if is_free[detection] and overlap > best_overlap:
                best_pair = pair
                best_overlap = overlap
            pair += 1
        if best_pair >= 0:
            detection = pair_detections[best_pair]
            is_free[detection] = False
            if label_is_valid[label] and detection_is_valid[detection]:
                true_positives += 1
                similarity += similarities[best_pair]
    return true_positives, similarity
