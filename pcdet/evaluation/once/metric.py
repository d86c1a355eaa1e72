"""ONCE's detection metric (Mao et al., 2021): KITTI's matching, at 50 recalls, where a box must face the right way.

Its evaluator has quirks on which all published figures rest. They are kept, and marked.
"""

import math
from collections.abc import Sequence

import numpy as np

from pcdet.config.settings import Settings
from pcdet.evaluation.kitti.matching import count_true_positives, true_positive_scores
from pcdet.evaluation.matching import check_frame_counts, frame_of_each_box
from pcdet.evaluation.overlaps import Overlaps, find_overlaps
from pcdet.evaluation.tables import format_table
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

CLASSES = ("Car", "Bus", "Truck", "Pedestrian", "Cyclist")
BANDS = {"overall": (0, math.inf), "0-30m": (0, 30), "30-50m": (30, 50), "50m-inf": (50, math.inf)}

_MIN_IOUS = {"Vehicle": 0.7, "Car": 0.7, "Bus": 0.7, "Truck": 0.7, "Pedestrian": 0.3, "Cyclist": 0.5}
_NO_VEHICLES = ("Pedestrian", "Cyclist")
_RECALL_STEPS = 50


class OnceMetric(Settings):
    """`EVALUATION` for ONCE. The defaults give the official figures."""

    separate_vehicles: bool = False
    """Whether cars, buses and trucks are scored apart, and not together as `Vehicle`."""

    true_overlap: bool = False
    """Whether boxes overlap as they really do. The official evaluator turns their footprints the wrong way."""

    example_submission: str | None = None
    """The organisers' example `result.pkl` for the test split. The submission then has its frames, in its order."""


def evaluate_once(
    labels: Sequence[Boxes[Array]], detections: Sequence[Boxes[Array]], settings: OnceMetric
) -> dict[str, float]:
    """Score each frame's detections, which have `names` and `scores`, against its labels, which have `names`.

    Returns:
        AP in per cent, under keys like `AP_Vehicle/overall` and `AP_mean/30-50m`.
    """
    check_frame_counts(labels, detections)
    all_labels = _joined(labels)
    all_detections = _joined(detections)
    pairs = _pairs(all_labels, all_detections, settings.true_overlap)

    names = CLASSES if settings.separate_vehicles else ("Vehicle", *_NO_VEHICLES)
    metrics = {}
    for name in names:
        for band in BANDS:
            metrics[f"AP_{name}/{band}"] = _average_precision(all_labels, all_detections, pairs, name, band)
    for band in BANDS:
        metrics[f"AP_mean/{band}"] = float(np.mean([metrics[f"AP_{name}/{band}"] for name in names]))
    return metrics


def once_table(metrics: dict[str, float]) -> str:
    """Lay out the figures of `evaluate_once`."""
    names = dict.fromkeys(key.partition("/")[0] for key in metrics)
    return format_table(
        list(BANDS), {name: [metrics[f"{name}/{band}"] for band in BANDS] for name in names}, decimals=2
    )


def _joined(frames: Sequence[Boxes[Array]]) -> Boxes[Array]:
    joined = Boxes.concatenate([frame.replace(boxes=frame.boxes[:, :7].astype(float)) for frame in frames])
    return joined.replace(frames=frame_of_each_box(frames), distances=np.linalg.norm(joined.boxes[:, :3], axis=1))


def _pairs(labels: Boxes[Array], detections: Boxes[Array], true_overlap: bool) -> Overlaps:
    """Those of any classes that overlap, and face within a quarter turn of each other."""
    factors = np.ones(7)
    if not true_overlap:
        factors[6] = -1  # a quirk
    least = min(_MIN_IOUS.values())
    pairs = find_overlaps(labels.boxes * factors, labels.frames, detections.boxes * factors, detections.frames, least)
    differences = np.abs(labels.boxes[pairs.rows_of_a, 6] - detections.boxes[pairs.rows_of_b, 6])
    differences = np.where(
        differences >= math.pi, 2 * math.pi - differences, differences
    )  # a quirk: over 2 pi, all pass
    return pairs.where(differences <= math.pi / 2)


def _roles(objects: Boxes[Array], name: str, band: str) -> tuple[Array, Array]:
    """Which boxes are valid, and which can be matched. By a quirk, those of every class can be outside the band."""
    nearest, furthest = BANDS[band]
    is_in_band = (objects.distances >= nearest) & (objects.distances < furthest)
    is_of_class = objects.names == name
    if name == "Vehicle":
        is_of_class = ~np.isin(objects.names, _NO_VEHICLES)
    return is_of_class & is_in_band, is_of_class | ~is_in_band


def _average_precision(labels: Boxes[Array], detections: Boxes[Array], pairs: Overlaps, name: str, band: str) -> float:
    label_is_valid, label_takes_part = _roles(labels, name, band)
    detection_is_valid, detection_takes_part = _roles(detections, name, band)
    can_match = (
        label_takes_part[pairs.rows_of_a] & detection_takes_part[pairs.rows_of_b] & (pairs.ious > _MIN_IOUS[name])
    )
    pair_labels, pair_detections, ious = pairs.where(can_match)
    pair_labels = pair_labels.astype(np.int64)
    pair_detections = pair_detections.astype(np.int64)
    scores = detections.scores.astype(float)

    matched_scores = true_positive_scores(pair_labels, pair_detections, label_is_valid, detection_is_valid, scores)
    precisions = np.zeros(_RECALL_STEPS + 1)
    for step, threshold in enumerate(_thresholds(matched_scores, int(label_is_valid.sum()))):
        is_free = scores >= threshold
        true_positives, _ = count_true_positives(
            pair_labels, pair_detections, ious, ious, label_is_valid, detection_is_valid, is_free
        )
        precisions[step] = true_positives / max(1, true_positives + np.count_nonzero(is_free & detection_is_valid))
    best_from_here_on = np.maximum.accumulate(precisions[::-1])[::-1]
    return 100 * float(best_from_here_on[1:].mean())


def _thresholds(matched_scores: Array, num_labels: int) -> list[float]:
    """The scores nearest to recalls of 0, 1/50 and so on. Unlike in KITTI, one true positive may serve several."""
    thresholds = []
    wanted_recall = 0.0
    for rank, score in enumerate(np.sort(matched_scores)[::-1].tolist(), start=1):
        is_last = rank == len(matched_scores)
        next_rank = rank + (not is_last)
        recall = (rank / num_labels + next_rank / num_labels) / 2
        if recall < wanted_recall and not is_last:
            continue
        thresholds.append(score)
        wanted_recall += 1 / _RECALL_STEPS
        while recall + 5e-7 > wanted_recall:
            thresholds.append(score)
            wanted_recall += 1 / _RECALL_STEPS
    return thresholds[: _RECALL_STEPS + 1]
