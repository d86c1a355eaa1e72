"""The official nuScenes detection metric, in its CVPR 2019 settings: mAP, five error terms, and NDS.

Boxes match by the distance between their centres on the ground, so AP says nothing about size or heading. The error
terms measure those on the true positives, and the detection score (NDS) combines them all (Caesar et al., 2020).
"""

import math

import numpy as np

from pcdet.evaluation.matching import UNMATCHED, match_greedily, same_frame_pairs
from pcdet.evaluation.nuscenes.report import DISTANCES, ERRORS, NuScenesReport
from pcdet.io.nuscenes_boxes import BICYCLE_RACK, CLASSES, GlobalBoxes
from pcdet.structures.geometry import Array, headings, rotation_matrices, wrap_angle

# Metres from the ego vehicle, beyond which a box is not scored.
_CLASS_RANGE = {
    "car": 50,
    "truck": 50,
    "bus": 50,
    "trailer": 50,
    "construction_vehicle": 50,
    "pedestrian": 40,
    "motorcycle": 40,
    "bicycle": 40,
    "traffic_cone": 30,
    "barrier": 30,
}
# Neither moves or has an attribute, and a cone looks the same from all sides.
_UNDEFINED_ERRORS = {
    "traffic_cone": ("orient_err", "vel_err", "attr_err"),
    "barrier": ("vel_err", "attr_err"),
}
_DISTANCE_FOR_ERRORS = 2.0  # the matches at this distance give the error terms
_RECALLS = np.linspace(0, 1, 101)
_FIRST_RECALL_STEP = 11  # recalls up to 0.1 do not count
_MIN_PRECISION = 0.1  # nor does precision below this


def evaluate_nuscenes(labels: GlobalBoxes, detections: GlobalBoxes, ego_positions: Array) -> NuScenesReport:
    """Score detections with the official nuScenes metric.

    Args:
        labels: The labels of all samples, in the global frame. They may include bicycle racks.
        detections: The detections of all samples, in the global frame.
        ego_positions: `[samples, 2 or more]` in metres, where the ego vehicle was.

    Returns:
        The APs and errors of all ten classes. A class without a true positive has an AP of 0, and errors of 1.
    """
    racks = labels[labels.names == BICYCLE_RACK]
    labels = labels[labels.scores != 0]  # a label's score is its number of LiDAR and radar points

    aps = np.zeros((len(CLASSES), len(DISTANCES)))
    errors = np.ones((len(CLASSES), len(ERRORS)))
    for row, name in enumerate(CLASSES):
        class_labels = _boxes_to_score(labels, name, ego_positions, racks)
        class_detections = _boxes_to_score(detections, name, ego_positions, racks)
        aps[row], errors[row] = _score_class(class_labels, class_detections, name)
    return NuScenesReport(aps, errors)


def _boxes_to_score(boxes: GlobalBoxes, name: str, ego_positions: Array, racks: GlobalBoxes) -> GlobalBoxes:
    """Those of the class that are within its range, and not parked in a rack."""
    boxes = boxes[boxes.names == name]
    ego_distances = np.linalg.norm(boxes.translation[:, :2] - ego_positions[boxes.samples, :2], axis=1)
    kept = ego_distances < _CLASS_RANGE[name]
    if name in ("bicycle", "motorcycle"):
        kept[_rows_in_racks(boxes, racks)] = False
    return boxes[kept]


def _rows_in_racks(boxes: GlobalBoxes, racks: GlobalBoxes) -> Array:
    """The rows of the boxes whose centre is inside a rack of their sample."""
    pair_boxes, pair_racks = same_frame_pairs(boxes.samples, racks.samples)
    offsets = boxes.translation[pair_boxes] - racks.translation[pair_racks]
    offsets_in_rack = np.einsum("nji,nj->ni", rotation_matrices(racks.rotation)[pair_racks], offsets)
    half_sizes = racks.size[pair_racks][:, [1, 0, 2]] / 2  # nuScenes gives the width first
    is_inside = (np.abs(offsets_in_rack) <= half_sizes).all(1)
    return pair_boxes[is_inside]


def _score_class(labels: GlobalBoxes, detections: GlobalBoxes, name: str) -> tuple[Array, Array]:
    """One class's AP at each of `DISTANCES`, and each of its `ERRORS`."""
    detections = detections[np.argsort(detections.scores, kind="stable")[::-1]]
    pair_detections, pair_labels = same_frame_pairs(detections.samples, labels.samples)
    offsets = detections.translation[pair_detections, :2] - labels.translation[pair_labels, :2]
    pair_distances = np.linalg.norm(offsets, axis=1)

    aps = np.zeros(len(DISTANCES))
    errors = np.ones(len(ERRORS))
    for column, max_distance in enumerate(DISTANCES):
        near = pair_distances < max_distance
        matches = match_greedily(pair_detections[near], pair_labels[near], -pair_distances[near], len(detections))
        is_true_positive = matches != UNMATCHED
        if not is_true_positive.any():
            continue

        true_positives = is_true_positive.cumsum()
        recall = true_positives / len(labels)
        precision = true_positives / np.arange(1, len(detections) + 1)
        aps[column] = _average_precision(recall, precision)

        if max_distance == _DISTANCE_FOR_ERRORS:
            score_at_recall = np.interp(_RECALLS, recall, detections.scores, right=0)
            matched = detections[is_true_positive]
            pair_errors = _pair_errors(labels[matches[is_true_positive]], matched, name)
            errors[:] = [_mean_over_recalls(pair_errors[term], matched.scores, score_at_recall) for term in ERRORS]

    errors[np.isin(ERRORS, _UNDEFINED_ERRORS.get(name, ()))] = np.nan
    return aps, errors


def _average_precision(recall: Array, precision: Array) -> float:
    """The area under the curve that lies above the least recall and precision, scaled to reach 1."""
    precision_at_recall = np.interp(_RECALLS, recall, precision, right=0)
    above_minimum = precision_at_recall[_FIRST_RECALL_STEP:] - _MIN_PRECISION
    return above_minimum.clip(min=0).mean() / (1 - _MIN_PRECISION)


def _pair_errors(labels: GlobalBoxes, detections: GlobalBoxes, name: str) -> dict[str, Array]:
    """Each error term for each matched pair; NaN where the label has no answer."""
    # The IoU that the boxes would have with the same centre and heading.
    intersections = np.minimum(labels.size, detections.size).prod(1)
    aligned_ious = intersections / (labels.size.prod(1) + detections.size.prod(1) - intersections)

    heading_errors = headings(rotation_matrices(labels.rotation)) - headings(rotation_matrices(detections.rotation))
    period = 2 * math.pi
    if name == "barrier":  # it has no front
        period = math.pi

    return {
        "trans_err": np.linalg.norm(labels.translation[:, :2] - detections.translation[:, :2], axis=1),
        "scale_err": 1 - aligned_ious,
        "orient_err": np.abs(wrap_angle(heading_errors, period=period)),
        "vel_err": np.linalg.norm(labels.velocity - detections.velocity, axis=1),
        "attr_err": np.where(labels.attributes == "", np.nan, labels.attributes != detections.attributes),
    }


def _mean_over_recalls(errors: Array, scores: Array, score_at_recall: Array) -> float:
    """The running mean of `errors`, which are sorted by falling `scores`, averaged over the recalls reached."""
    is_known = ~np.isnan(errors)
    last_step = np.flatnonzero(score_at_recall).max(initial=0)
    if last_step < _FIRST_RECALL_STEP or not is_known.any():
        return 1.0
    running_means = np.nancumsum(errors) / is_known.cumsum().clip(min=1)
    reached_scores = score_at_recall[_FIRST_RECALL_STEP : last_step + 1]
    error_at_recall = np.interp(reached_scores, scores[::-1], running_means[::-1])
    return float(error_at_recall.mean())
