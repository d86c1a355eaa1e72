"""Pairs detections with labels loosely, so that a poor box or a wrong class shows as that, and not as a miss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pcdet.evaluation.lidar.metric import join_frames, precision_recall
from pcdet.evaluation.lidar.report import WHOLE_RANGE, Curve
from pcdet.evaluation.matching import UNMATCHED, match_greedily
from pcdet.evaluation.overlaps import Overlaps, find_overlaps
from pcdet.inference.predictor import USUAL_THRESHOLD
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array, wrap_angle

MIN_IOU = 0.1  # in 3D, for a pair
POOR_IOU = 0.4  # below which a confident detection disagrees with its label's box

_FEWEST_TO_TRUST = 3  # right detections of a class, for the model's word on it to count


class Suspect(NamedTuple):
    """A confident detection that the labels contradict."""

    row: int  # among the detections
    reason: str


@dataclass(frozen=True)
class Analysis:
    """The boxes of all frames, each with the field `frames`, and how they pair up.

    Attributes:
        class_names: The model's.
        labels: Of any name.
        detections: Those that reach their class's threshold, by falling score.
        matches: `[D]` the row of each detection's label, which may be of another class, or `UNMATCHED`.
        ious: `[D]` the 3D IoU with that label, or 0.
        curves: Precision and recall, for each class that has labels.
        thresholds: For each class, the score of the best F1.
    """

    class_names: Sequence[str]
    labels: Boxes[Array]
    detections: Boxes[Array]
    matches: Array
    ious: Array
    curves: list[Curve]
    thresholds: dict[str, float]

    @property
    def matched_names(self) -> Array:
        """`[D]`: the name of each detection's label, or an empty one."""
        return np.append(self.labels.names, "")[self.matches]

    @property
    def is_right(self) -> Array:
        """`[D]`: whether a detection has a label of its class."""
        return self.matched_names == self.detections.names

    @property
    def is_found(self) -> Array:
        """`[L]`: whether a label has a detection of its class."""
        is_found = np.zeros(len(self.labels), bool)
        is_found[self.matches[self.is_right]] = True
        return is_found

    def confusion(self) -> Array:
        """Counts `[C + 2, C + 1]` by label and by detection.

        The rows are the classes, labels of other names, and the background. The columns are the classes, and misses.
        """
        classes = len(self.class_names)
        label_rows = _positions(self.labels.names, self.class_names)
        counts = np.zeros((classes + 2, classes + 1), int)
        rows = np.append(label_rows, classes + 1)[self.matches]
        np.add.at(counts, (rows, _positions(self.detections.names, self.class_names)), 1)
        counts[:classes, classes] = np.bincount(label_rows, minlength=classes)[:classes] - counts[:classes].sum(1)
        return counts

    def box_errors(self, name: str) -> Array:
        """`[N, 7]`: each right detection of a class minus its label, in metres and radians."""
        rows = self.is_right & (self.detections.names == name)
        errors = self.detections.boxes[rows] - self.labels.boxes[self.matches[rows]]
        errors[:, 6] = wrap_angle(errors[:, 6])
        return errors

    def mistakes_by_frame(self, num_frames: int) -> Array:
        """`[F]`: the labels of the classes that were not found, plus the detections on nothing."""
        is_missed = np.isin(self.labels.names, self.class_names) & ~self.is_found
        frames = np.concatenate([self.labels.frames[is_missed], self.detections.frames[self.matches == UNMATCHED]])
        return np.bincount(frames, minlength=num_frames)

    def suspects(self) -> list[Suspect]:
        """Where the labels may be wrong, best score first.

        A detection is confident if it scores at least as high as half of its class's right ones. A class whose
        detections are mostly wrong has none.
        """
        names = self.detections.names
        scores = self.detections.scores
        is_right = self.is_right
        is_confident = np.zeros(len(names), bool)
        for name in self.class_names:
            right_scores = scores[is_right & (names == name)]
            if len(right_scores) >= max(_FEWEST_TO_TRUST, (names == name).sum() / 2):
                is_confident |= (names == name) & (scores >= np.median(right_scores))

        label_names = self.matched_names
        turn = np.abs(wrap_angle(self.detections.boxes[:, 6] - np.append(self.labels.boxes[:, 6], 0)[self.matches]))
        reasons = {
            "no label": self.matches == UNMATCHED,
            "another class": ~is_right & np.isin(label_names, self.class_names),
            "another box": is_right & (self.ious < POOR_IOU),
            "the opposite heading": is_right & (turn > np.pi / 2),
        }
        first_reasons = np.select(list(reasons.values()), list(reasons), "")
        return [Suspect(int(row), first_reasons[row]) for row in np.flatnonzero(is_confident & (first_reasons != ""))]


def analyse(labels: Sequence[Boxes[Array]], detections: Sequence[Boxes[Array]], class_names: Sequence[str]) -> Analysis:
    """Match within each class, choose each class's threshold, and then match what is left across the classes."""
    all_labels = join_frames(labels)
    found = join_frames(detections)
    found = found[np.isin(found.names, class_names)]
    pairs = find_overlaps(found.boxes, found.frames, all_labels.boxes, all_labels.frames, MIN_IOU)
    matches = _match(pairs.where(found.names[pairs.rows_of_a] == all_labels.names[pairs.rows_of_b]), len(found))

    curves = []
    thresholds = dict.fromkeys(class_names, USUAL_THRESHOLD)
    for name in class_names:
        num_labels = int((all_labels.names == name).sum())
        if num_labels == 0:
            continue
        rows = found.names == name
        steps = precision_recall(matches[rows] != UNMATCHED, found.scores[rows], num_labels)
        curves.append(Curve(name, "3d", MIN_IOU, WHOLE_RANGE, num_labels, *steps))
        if (best := curves[-1].best_step) is not None:
            thresholds[name] = float(curves[-1].scores[best])

    is_kept = found.scores >= np.array(list(thresholds.values()))[_positions(found.names, class_names)]
    matches[~is_kept] = UNMATCHED
    is_open = (is_kept & (matches == UNMATCHED))[pairs.rows_of_a] & ~np.isin(pairs.rows_of_b, matches)
    matches = np.maximum(matches, _match(pairs.where(is_open), len(found)))

    ious = np.zeros(len(found))
    chosen = pairs.where(matches[pairs.rows_of_a] == pairs.rows_of_b)
    ious[chosen.rows_of_a] = chosen.ious
    return Analysis(class_names, all_labels, found[is_kept], matches[is_kept], ious[is_kept], curves, thresholds)


def _match(pairs: Overlaps, num_detections: int) -> Array:
    return match_greedily(
        pairs.rows_of_a.astype(np.int64), pairs.rows_of_b.astype(np.int64), pairs.ious, num_detections
    )


def _positions(names: Array, class_names: Sequence[str]) -> Array:
    """Each name's position among the classes, or their number for another name."""
    positions = np.full(len(names), len(class_names))
    for position, name in enumerate(class_names):
        positions[names == name] = position
    return positions
