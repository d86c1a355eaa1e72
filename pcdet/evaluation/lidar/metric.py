"""A metric in the LiDAR frame, for any classes: AP by 3D overlap, bird's-eye overlap and distance between centres.

It needs no camera and no levels of difficulty. AP is the whole area under the curve, not a mean over fixed recalls,
so a perfect detector scores 100 however few labels there are.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from pcdet.evaluation.lidar.report import WHOLE_RANGE, Band, Curve, LidarReport
from pcdet.evaluation.lidar.settings import LidarMetric
from pcdet.evaluation.matching import UNMATCHED, check_frame_counts, match_greedily, same_frame_pairs
from pcdet.ops import boxes_iou_3d, boxes_iou_bev
from pcdet.structures.boxes import Boxes, FrameBoxes
from pcdet.structures.geometry import Array

_ROUNDING = 1e-9  # so that a pair right at its threshold matches


def evaluate_lidar(
    labels: Sequence[Boxes[Array] | FrameBoxes],
    detections: Sequence[Boxes[Array] | FrameBoxes],
    class_names: Sequence[str],
    settings: LidarMetric | None = None,
) -> LidarReport:
    """Score detections of any classes in the LiDAR frame.

    From the highest score down, each detection takes the closest label of its class and frame that is still free.

    Args:
        labels: Each frame's boxes `[M, 7 or more]`, in metres and radians, with their `names`.
        detections: Each frame's boxes with their `names` and `scores`, in the same order of frames.
        class_names: The classes to score. One without labels is left out of the mean.
        settings: The thresholds. By default an IoU of 0.5, and 1 m between centres.

    Returns:
        The curves and APs of each class.

    Raises:
        ConfigError: If a threshold is given for a class that is not in `class_names`.
        ValueError: If the numbers of frames differ.
    """
    if settings is None:
        settings = LidarMetric()
    settings.check_classes(class_names)
    check_frame_counts(labels, detections)

    all_labels = join_frames(labels)
    all_detections = join_frames(detections)
    curves: list[Curve] = []
    for name in class_names:
        class_labels = all_labels[all_labels.names == name]
        class_detections = all_detections[all_detections.names == name]
        curves.extend(_class_curves(class_labels, class_detections, name, settings))
    return LidarReport(curves, tuple(class_names), settings.headline)


def join_frames(frames: Sequence[Boxes[Array] | FrameBoxes]) -> Boxes[Array]:
    """All frames' boxes in float64, by falling score, with `names`, `scores` and the `frames` that they are in."""
    parts = [Boxes(np.zeros((0, 7)), names=np.zeros(0, str), scores=np.zeros(0), frames=np.zeros(0, int))]
    for number, frame in enumerate(frames):
        if isinstance(frame, Boxes):
            frame = FrameBoxes(frame.boxes, frame.names, frame.fields.get("scores"))
        boxes, names, scores = frame
        if len(names) == 0:
            continue
        if scores is None:
            scores = np.zeros(len(names))
        part = Boxes(
            np.asarray(boxes, np.float64)[:, :7],
            names=np.asarray(names, str),
            scores=np.asarray(scores, np.float64),
            frames=np.full(len(names), number),
        )
        parts.append(part)
    joined = Boxes.concatenate(parts)
    return joined[np.argsort(-joined.scores, kind="stable")]


def _class_curves(labels: Boxes[Array], detections: Boxes[Array], name: str, settings: LidarMetric) -> Iterator[Curve]:
    """One class's curves, for each band that has labels and each kind of matching."""
    matches_by_kind = _match(labels, detections, name, settings)
    label_ranges = np.linalg.norm(labels.boxes[:, :2], axis=1)
    detection_ranges = np.linalg.norm(detections.boxes[:, :2], axis=1)

    for band in _bands(settings):
        num_labels = int(_in_band(label_ranges, band).sum())
        if num_labels == 0:
            continue
        for kind, matches in matches_by_kind.items():
            is_true_positive = matches != UNMATCHED
            # A true positive is in its label's band.
            in_band = _in_band(np.where(is_true_positive, label_ranges[matches], detection_ranges), band)
            scores, precision, recall = precision_recall(
                is_true_positive[in_band], detections.scores[in_band], num_labels
            )
            yield Curve(name, kind, settings.threshold(kind, name), band, num_labels, scores, precision, recall)


def _match(labels: Boxes[Array], detections: Boxes[Array], name: str, settings: LidarMetric) -> dict[str, Array]:
    """For each kind of matching, the row of each detection's label, or `UNMATCHED`."""
    pair_detections, pair_labels = same_frame_pairs(detections.frames, labels.frames)
    detection_boxes = detections.boxes[pair_detections]
    label_boxes = labels.boxes[pair_labels]
    detection_tensor = torch.from_numpy(detection_boxes)
    label_tensor = torch.from_numpy(label_boxes)

    # A distance is negated, so that higher is closer for every kind.
    closeness_by_kind = {
        "bev": boxes_iou_bev(detection_tensor, label_tensor, aligned=True).numpy(),
        "3d": boxes_iou_3d(detection_tensor, label_tensor, aligned=True).numpy(),
        "distance": -np.linalg.norm(detection_boxes[:, :2] - label_boxes[:, :2], axis=1),
    }
    matches_by_kind = {}
    for kind, closeness in closeness_by_kind.items():
        min_closeness = settings.threshold(kind, name)
        if kind == "distance":
            min_closeness = -min_closeness
        near = closeness >= min_closeness - _ROUNDING
        matches = match_greedily(pair_detections[near], pair_labels[near], closeness[near], len(detections))
        matches_by_kind[kind] = matches
    return matches_by_kind


def precision_recall(is_true_positive: Array, scores: Array, num_labels: int) -> tuple[Array, Array, Array]:
    """Each distinct one of the falling `scores`, and the precision and recall of the detections that reach it."""
    last_of_each_score = np.flatnonzero(np.diff(scores, append=-np.inf))  # equal scores are kept or dropped together
    true_positives = is_true_positive.cumsum()[last_of_each_score]
    precision = true_positives / (last_of_each_score + 1)
    recall = true_positives / num_labels
    return scores[last_of_each_score], precision, recall


def _bands(settings: LidarMetric) -> list[Band]:
    if not settings.range_bands:
        return [WHOLE_RANGE]
    borders = (0, *settings.range_bands, math.inf)
    return [WHOLE_RANGE, *itertools.pairwise(borders)]


def _in_band(ranges: Array, band: Band) -> Array:
    nearest, furthest = band
    return (ranges >= nearest) & (ranges < furthest)
