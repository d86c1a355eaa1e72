"""Waymo's detection metric (Sun et al., 2020): AP, and APH, which weighs each match by its heading's accuracy."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pcdet.evaluation.overlaps import Overlaps, find_overlaps
from pcdet.evaluation.tables import format_table
from pcdet.evaluation.waymo.matching import assignment_changes
from pcdet.io.waymo.messages import CLASSES
from pcdet.io.waymo.objects import WaymoObjects
from pcdet.structures.geometry import Array, wrap_angle

LEVELS = (1, 2)
RANGES = ("[0, 30)", "[30, 50)", "[50, +inf)")
TYPES = tuple(name.upper() for name in CLASSES[1:])
MEAN = "OBJECT_TYPE_ALL_NS"  # the leaderboard's name for the mean over all types but signs

_RANGE_BORDERS = (30, 50)  # metres
_CUTOFFS = (np.arange(101) * 0.01).astype(np.float32)
_MIN_IOUS = np.array([np.inf, 0.7, 0.5, 0.5, 0.5])  # by type
_SMALLEST_SIDE = 0.01  # metres; a box needs more to overlap anything
_MOST_POINTS_AT_LEVEL_2 = 5
_WEIGHT_PER_IOU = 1e6
_RECALL_STEP = 0.05
_BOXES_AT_ONCE = 2_000_000


class Counts(NamedTuple):
    """Sums over the frames, for each of G groups of boxes and each cut-off. All are `[G, 101]`.

    Attributes:
        matches: The true positives, at either level.
        heading_accuracy: Summed over those.
        false_positives: The unmatched detections that are not in a no-label zone.
        easy_misses: The unmatched labels of level 1.
        all_misses: Those of both levels.
    """

    matches: Array
    heading_accuracy: Array
    false_positives: Array
    easy_misses: Array
    all_misses: Array


def evaluate_waymo(labels: WaymoObjects, detections: WaymoObjects) -> dict[str, float]:
    """Score detections, whose frames are numbered like the labels'.

    Returns:
        Figures from 0 to 1, under keys like `OBJECT_TYPE_TYPE_VEHICLE_LEVEL_1/APH` and
        `RANGE_TYPE_VEHICLE_[0, 30)_LEVEL_2/AP`.
    """
    parts = [_count(*part) for part in _by_frames(labels, detections)]
    by_type, by_range = (Counts(*np.sum(counts, axis=0)) for counts in zip(*parts, strict=True))

    metrics: dict[str, float] = {}
    for number, name in enumerate(TYPES, start=1):
        metrics |= _figures(by_type, number, f"OBJECT_TYPE_TYPE_{name}")
    for level in LEVELS:
        for figure in ("AP", "APH"):
            values = [metrics[f"OBJECT_TYPE_TYPE_{name}_LEVEL_{level}/{figure}"] for name in TYPES if name != "SIGN"]
            metrics[f"{MEAN}_LEVEL_{level}/{figure}"] = float(np.mean(values))
    for number, name in enumerate(TYPES, start=1):
        for part, distances in enumerate(RANGES):
            metrics |= _figures(by_range, number * len(RANGES) + part, f"RANGE_TYPE_{name}_{distances}")
    return metrics


def waymo_table(metrics: dict[str, float]) -> str:
    """Lay out the figures of `evaluate_waymo`."""
    endings = [f"LEVEL_{level}/{figure}" for level in LEVELS for figure in ("AP", "APH")]
    rows = {}
    for name in TYPES:
        rows[name.capitalize()] = f"OBJECT_TYPE_TYPE_{name}"
        rows |= {f"  {name.lower()} {distances}": f"RANGE_TYPE_{name}_{distances}" for distances in RANGES}
    rows["Mean without signs"] = MEAN
    values = {title: [metrics[f"{key}_{ending}"] for ending in endings] for title, key in rows.items()}
    return format_table(["L1 AP", "L1 APH", "L2 AP", "L2 APH"], values, decimals=4)


def _by_frames(labels: WaymoObjects, detections: WaymoObjects) -> Iterator[tuple[WaymoObjects, WaymoObjects]]:
    """The boxes that count, some frames at a time, so that the working memory does not grow with the split."""
    label_counts = (labels.num_points > 0) & (labels.types > 0) & (labels.types < len(CLASSES))
    detection_counts = (detections.scores >= 0) & (detections.types > 0) & (detections.types < len(CLASSES))
    num_parts = 1 + (len(labels.frames) + len(detections.frames)) // _BOXES_AT_ONCE
    for part in range(num_parts):
        yield (
            labels.take(label_counts & (labels.frames % num_parts == part)),
            detections.take(detection_counts & (detections.frames % num_parts == part)),
        )


def _count(labels: WaymoObjects, detections: WaymoObjects) -> tuple[Counts, Counts]:
    """By type, and by type and range. A pair that lies across a range's border is a miss and a false positive there."""
    label_groups, detection_groups = (
        objects.frames.astype(np.int64) * len(CLASSES) + objects.types for objects in (labels, detections)
    )
    pairs = find_overlaps(detections.boxes, detection_groups, labels.boxes, label_groups, _MIN_IOUS.min())
    has_volume = _has_volume(detections.boxes)[pairs.rows_of_a] & _has_volume(labels.boxes)[pairs.rows_of_b]
    pairs = pairs.where(has_volume & (pairs.ious >= _MIN_IOUS[detections.types[pairs.rows_of_a]]))

    by_type = _count_groups(labels, labels.types, detections, detections.types, pairs)
    by_range = _count_groups(labels, _range_groups(labels), detections, _range_groups(detections), pairs)
    return by_type, by_range


def _has_volume(boxes: Array) -> Array:
    return np.asarray((boxes[:, 3:6] > _SMALLEST_SIDE).all(axis=1))


def _range_groups(objects: WaymoObjects) -> Array:
    distances = np.linalg.norm(objects.boxes[:, :3], axis=1)
    return objects.types * len(RANGES) + np.searchsorted(_RANGE_BORDERS, distances, "right")


def _count_groups(
    labels: WaymoObjects, label_groups: Array, detections: WaymoObjects, detection_groups: Array, pairs: Overlaps
) -> Counts:
    num_groups = len(CLASSES) * len(RANGES)
    pair_detections, pair_labels, ious = pairs.where(detection_groups[pairs.rows_of_a] == label_groups[pairs.rows_of_b])
    paired = np.unique(pair_detections)
    best_first = paired[np.argsort(-detections.scores[paired], kind="stable")]
    first_pairs = np.searchsorted(pair_detections, np.arange(len(detections.scores) + 1))
    weights = np.floor(ious * _WEIGHT_PER_IOU + 0.5).astype(np.int64)
    changed, signs, causes = assignment_changes(
        best_first, first_pairs, pair_labels, pair_detections, weights, len(label_groups)
    )

    # A detection counts, and so do the changes that it causes, at the highest cut-off that it reaches and at all below.
    highest_cutoffs = np.searchsorted(_CUTOFFS, detections.scores, "right") - 1
    cells = detection_groups.astype(np.int64) * len(_CUTOFFS) + highest_cutoffs

    def from_cutoff_on(rows: Array | slice, values: Array) -> Array:
        sums = np.bincount(cells[rows], values, num_groups * len(_CUTOFFS)).reshape(num_groups, -1)
        return sums[:, ::-1].cumsum(axis=1)[:, ::-1]

    is_easy = _levels(labels) == 1
    can_be_false = ~detections.in_no_label_zone
    changed_labels = pair_labels[changed]
    changed_detections = pair_detections[changed]
    heading_errors = np.abs(wrap_angle(labels.boxes[changed_labels, 6] - detections.boxes[changed_detections, 6]))
    matches = from_cutoff_on(causes, signs)
    easy_matches = from_cutoff_on(causes, signs * is_easy[changed_labels])
    excused_by_a_match = from_cutoff_on(causes, signs * can_be_false[changed_detections])
    return Counts(
        matches=matches,
        heading_accuracy=from_cutoff_on(causes, signs * (1 - heading_errors / math.pi)),
        false_positives=from_cutoff_on(slice(None), can_be_false) - excused_by_a_match,
        easy_misses=np.bincount(label_groups, is_easy, num_groups)[:, None] - easy_matches,
        all_misses=np.bincount(label_groups, minlength=num_groups)[:, None] - matches,
    )


def _levels(labels: WaymoObjects) -> Array:
    by_points = np.where(labels.num_points <= _MOST_POINTS_AT_LEVEL_2, 2, 1)
    return np.where(labels.difficulties != 0, labels.difficulties, by_points)


def _figures(counts: Counts, group: int, name: str) -> dict[str, float]:
    """A matched label of level 2 is a true positive at level 1 too. The levels differ only in their misses."""
    matches = counts.matches[group]
    positives = np.maximum(matches + counts.false_positives[group], 1)
    figures = {}
    for level, misses in zip(LEVELS, (counts.easy_misses[group], counts.all_misses[group]), strict=True):
        recalls = matches / np.maximum(matches + misses, 1)
        figures[f"{name}_LEVEL_{level}/AP"] = _area(recalls, matches / positives)
        figures[f"{name}_LEVEL_{level}/APH"] = _area(recalls, counts.heading_accuracy[group] / positives)
    return figures


def _area(recalls: Array, precisions: Array) -> float:
    """The area under the best precision at each recall or beyond."""
    best_at = {0.0: 0.0}
    for recall, precision in zip(recalls.astype(np.float32).tolist(), precisions.tolist(), strict=True):
        best_at[recall] = max(best_at.get(recall, 0), precision)

    curve: list[tuple[float, float]] = []  # from the highest recall down
    best = 0.0
    for recall in sorted(best_at, reverse=True):
        while curve and curve[-1][0] - recall > _RECALL_STEP + 1e-6:
            curve.append((curve[-1][0] - _RECALL_STEP, best))
        if recall > 0:
            best = max(best, best_at[recall])
        curve.append((recall, best))
    return sum((high - low) * (first + second) / 2 for (high, first), (low, second) in itertools.pairwise(curve))
