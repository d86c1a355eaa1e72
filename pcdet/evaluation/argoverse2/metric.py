"""Argoverse 2's detection metric (Wilson et al., 2021): AP by the distance of centres, three errors, and CDS."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from pcdet.evaluation.matching import same_frame_pairs
from pcdet.evaluation.tables import format_table
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array, wrap_angle

CATEGORIES = (
    *("ARTICULATED_BUS", "BICYCLE", "BICYCLIST", "BOLLARD", "BOX_TRUCK", "BUS", "CONSTRUCTION_BARREL"),
    *("CONSTRUCTION_CONE", "DOG", "LARGE_VEHICLE", "MESSAGE_BOARD_TRAILER", "MOBILE_PEDESTRIAN_CROSSING_SIGN"),
    *("MOTORCYCLE", "MOTORCYCLIST", "PEDESTRIAN", "REGULAR_VEHICLE", "SCHOOL_BUS", "SIGN", "STOP_SIGN", "STROLLER"),
    *("TRUCK", "TRUCK_CAB", "VEHICULAR_TRAILER", "WHEELCHAIR", "WHEELED_DEVICE", "WHEELED_RIDER"),
)
FIGURES = ("AP", "ATE", "ASE", "AOE", "CDS")
MEAN = "AVERAGE_METRICS"
OFFICIAL_RANGE = 150.0  # metres

_DISTANCES = (0.5, 1.0, 2.0, 4.0)  # metres between centres, below which a pair is a true positive
_DISTANCE_FOR_ERRORS = 2.0
_WORST_ERRORS = np.array([_DISTANCE_FOR_ERRORS, 1, math.pi])
_MAX_DETECTIONS = 100  # of a category in a sweep
_RECALLS = np.linspace(0, 1, 101)


class Log(NamedTuple):
    """The boxes of one log. Each has the `times` of its sweep and `names` in upper case.

    Attributes:
        labels: Those that have points.
        detections: With their `scores`.
        is_in_region: Tells which of some boxes are in the region of interest.
    """

    labels: Boxes[Array]
    detections: Boxes[Array]
    is_in_region: Callable[[Boxes[Array]], Array]


def evaluate_argoverse2(
    logs: Iterable[Log], max_range: float = OFFICIAL_RANGE, only_labelled_categories: bool = False
) -> dict[str, float]:
    """Score detections.

    Args:
        logs: At least one, in the order of their ids, which settles equal scores.
        max_range: The distance in metres from which boxes are left out.
        only_labelled_categories: Whether the mean leaves out the categories that have no label at all.

    Returns:
        Each of `FIGURES`, under keys like `BUS/AP` and `AVERAGE_METRICS/CDS`.
    """
    label_counts = np.zeros(len(CATEGORIES), int)
    labelled: set[str] = set()
    judged = []
    for log in logs:
        labelled.update(np.unique(log.labels.names).tolist())
        labels = _within(log.labels, max_range)
        labels = labels[log.is_in_region(labels)]
        detections = _best_of_each_sweep(_within(log.detections, max_range))
        judged.append(_with_errors(detections[log.is_in_region(detections)], labels))
        label_counts += np.bincount(labels.categories, minlength=len(CATEGORIES))

    categories, scores, errors = (np.concatenate(parts) for parts in zip(*judged, strict=True))
    rows = {}
    for number, name in enumerate(CATEGORIES):
        is_own = categories == number
        rows[name] = _figures(scores[is_own], errors[is_own], label_counts[number])
    averaged = [name for name in CATEGORIES if name in labelled or not only_labelled_categories]
    rows[MEAN] = np.mean([rows[name] for name in averaged or CATEGORIES], axis=0)
    return {
        f"{name}/{figure}": float(row[column]) for name, row in rows.items() for column, figure in enumerate(FIGURES)
    }


def argoverse2_table(metrics: dict[str, float]) -> str:
    """Lay out the figures of `evaluate_argoverse2`."""
    rows = {name: [metrics[f"{name}/{figure}"] for figure in FIGURES] for name in (*CATEGORIES, MEAN)}
    return format_table(FIGURES, rows, decimals=3)


def _within(objects: Boxes[Array], max_range: float) -> Boxes[Array]:
    """Those of the scored categories, with the number of each one's as `categories`."""
    kept = objects[np.isin(objects.names, CATEGORIES) & (np.linalg.norm(objects.boxes[:, :3], axis=1) < max_range)]
    return kept.replace(categories=np.searchsorted(CATEGORIES, kept.names))


def _groups(objects: Boxes[Array], times: Array) -> Array:
    """A number for each box's sweep and category. `times` has all the sweeps', in rising order."""
    return np.searchsorted(times, objects.times) * len(CATEGORIES) + objects.categories


def _best_of_each_sweep(detections: Boxes[Array]) -> Boxes[Array]:
    """Sorted by sweep and category, and in each of those the best first."""
    groups = _groups(detections, np.unique(detections.times))
    order = np.lexsort((-detections.scores, groups))
    ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return detections[order[ranks < _MAX_DETECTIONS]]


def _with_errors(detections: Boxes[Array], labels: Boxes[Array]) -> tuple[Array, Array, Array]:
    """Each detection's category, its score, and its errors `[3]`, which are infinite unless it wins a label.

    Each picks its nearest label, and of those that pick one, the best wins it: from any distance, and with no second
    choice for the others.
    """
    times = np.union1d(detections.times, labels.times)
    pair_detections, pair_labels = same_frame_pairs(_groups(detections, times), _groups(labels, times))
    distances = np.linalg.norm(detections.boxes[pair_detections, :3] - labels.boxes[pair_labels, :3], axis=1)
    nearest_first = np.lexsort((distances, pair_detections))
    picks = nearest_first[np.unique(pair_detections, return_index=True)[1]]
    wins = picks[np.unique(pair_labels[picks], return_index=True)[1]]

    found = detections.boxes[pair_detections[wins]]
    true = labels.boxes[pair_labels[wins]]
    size_ratios = np.minimum(found[:, 3:6], true[:, 3:6]) / np.maximum(found[:, 3:6], true[:, 3:6])
    heading_errors = np.abs(wrap_angle(found[:, 6] - true[:, 6]))
    errors = np.full((len(detections), 3), np.inf)
    errors[pair_detections[wins]] = np.column_stack([distances[wins], 1 - size_ratios.prod(axis=1), heading_errors])
    return detections.categories, detections.scores, errors


def _figures(scores: Array, errors: Array, num_labels: int) -> Array:
    """`FIGURES` for one category."""
    if num_labels == 0 or len(scores) == 0:
        return np.array([0, *_WORST_ERRORS, 0])
    distances = errors[np.argsort(-scores, kind="stable"), 0]
    average_precision = np.mean([_average_precision(distances < limit, num_labels) for limit in _DISTANCES])
    mean_errors = _WORST_ERRORS
    if (distances < _DISTANCE_FOR_ERRORS).any():
        mean_errors = errors[errors[:, 0] < _DISTANCE_FOR_ERRORS].mean(axis=0)
    return np.array([average_precision, *mean_errors, average_precision * np.mean(1 - mean_errors / _WORST_ERRORS)])


def _average_precision(is_true: Array, num_labels: int) -> float:
    true_positives = is_true.cumsum()
    precisions = true_positives / np.arange(1, len(is_true) + 1)
    best_from_here_on = np.maximum.accumulate(precisions[::-1])[::-1]
    return float(np.interp(_RECALLS, true_positives / num_labels, best_from_here_on, right=0).mean())
