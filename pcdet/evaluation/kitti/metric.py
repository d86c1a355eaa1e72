"""The official KITTI metric: AP by image, bird's-eye and 3D overlap, and orientation similarity (AOS).

Each class is scored at three levels of difficulty, which a label's height in the image, its occlusion and its
truncation decide (Geiger et al., 2012). AP is the mean precision at 40 recalls; older papers use 11.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from pcdet.errors import ConfigError
from pcdet.evaluation.kitti.matching import RECALL_STEPS, count_true_positives, score_thresholds, true_positive_scores
from pcdet.evaluation.kitti.report import LEVELS, KittiReport, Row
from pcdet.evaluation.matching import check_frame_counts, frame_of_each_box, same_frame_pairs
from pcdet.io.kitti_labels import DONT_CARE, MAX_OCCLUSION, MAX_TRUNCATION, MIN_HEIGHT, KittiObjects
from pcdet.ops import boxes_iou_3d, boxes_iou_bev
from pcdet.structures.geometry import Array


class MinOverlap(NamedTuple):
    """The IoUs that a match must exceed, for one class."""

    official: float
    loose_image: float
    loose_bev_and_3d: float

    def threshold(self, kind: str, loose: bool) -> float:
        """The one for this kind of overlap: `3d`, `bev` or `image`."""
        if not loose:
            return self.official
        if kind == "image":
            return self.loose_image
        return self.loose_bev_and_3d


MIN_OVERLAP = {
    "Car": MinOverlap(0.7, 0.7, 0.5),
    "Pedestrian": MinOverlap(0.5, 0.5, 0.25),
    "Cyclist": MinOverlap(0.5, 0.5, 0.25),
    "Van": MinOverlap(0.7, 0.7, 0.5),
    "Person_sitting": MinOverlap(0.5, 0.5, 0.25),
    "Truck": MinOverlap(0.7, 0.5, 0.5),
}
# Detecting a label of the neighbouring class is neither right nor wrong.
_NEIGHBOURING_CLASS = {"Car": "Van", "Pedestrian": "Person_sitting"}
_UNKNOWN_ALPHA = -10


def evaluate_kitti(
    labels: Sequence[KittiObjects], detections: Sequence[KittiObjects], class_names: Sequence[str]
) -> KittiReport:
    """Score detections with the official KITTI metric.

    Args:
        labels: Each frame's labels, in the camera's frame, with its `DontCare` regions.
        detections: Each frame's detections, with scores, in the same order of frames.
        class_names: The classes to score: some of Car, Pedestrian, Cyclist, Van, Person_sitting and Truck.

    Returns:
        The precision curves and APs of each class.

    Raises:
        ConfigError: If the metric has no thresholds for a class.
        ValueError: If the numbers of frames differ.
    """
    check_classes(class_names)
    check_frame_counts(labels, detections)
    split = _PairedSplit(labels, detections)
    rows: list[Row] = []
    for name in class_names:
        rows.extend(split.rows(name))
    label_counts = {name: split.valid_labels(name).sum(1).tolist() for name in class_names}
    return KittiReport(rows, label_counts)


def check_classes(class_names: Sequence[str], other_fix: str = "") -> None:
    """Raise a `ConfigError` if the metric has no thresholds for a class. `other_fix` is added to its advice."""
    unknown = [name for name in class_names if name not in MIN_OVERLAP]
    if not unknown:
        return
    fix = f"use some of {', '.join(MIN_OVERLAP)}"
    if other_fix:
        fix += f"; {other_fix}"
    raise ConfigError(f"the KITTI metric has no class {', '.join(unknown)}", fix=fix)


class _PairedSplit:
    """All frames as one, with every pair of a label and a detection that touch, in the image or seen from above.

    The overlaps are computed once, and serve every class, level and threshold.
    """

    def __init__(self, labels: Sequence[KittiObjects], detections: Sequence[KittiObjects]) -> None:
        self.labels = KittiObjects.concatenate(labels)
        self.detections = KittiObjects.concatenate(detections)
        self.scores = np.ascontiguousarray(self.detections.score)
        pair_labels, pair_detections = same_frame_pairs(frame_of_each_box(labels), frame_of_each_box(detections))

        label_rectangles = self.labels.bbox[pair_labels]
        detection_rectangles = self.detections.bbox[pair_detections]
        intersections = _area(_intersect(label_rectangles, detection_rectangles))
        detection_areas = _area(detection_rectangles)
        unions = _area(label_rectangles) + detection_areas - intersections

        # The largest share of each detection that lies in one unlabelled region.
        self.dont_care_shares = np.zeros(len(self.detections))
        in_region = (self.labels.names == DONT_CARE)[pair_labels] & (intersections > 0)
        shares = intersections[in_region] / detection_areas[in_region]
        np.maximum.at(self.dont_care_shares, pair_detections[in_region], shares)

        label_boxes = _upright_boxes(self.labels)[pair_labels]
        detection_boxes = _upright_boxes(self.detections)[pair_detections]
        overlaps = {
            "3d": boxes_iou_3d(label_boxes, detection_boxes, aligned=True).numpy(),
            "bev": boxes_iou_bev(label_boxes, detection_boxes, aligned=True).numpy(),
            "image": intersections / np.maximum(unions, 1e-12),
        }

        touching = (overlaps["bev"] > 0) | (intersections > 0)
        self.pair_labels = pair_labels[touching]
        self.pair_detections = pair_detections[touching]
        self.overlaps = {kind: ious[touching] for kind, ious in overlaps.items()}
        angle_errors = self.labels.alpha[self.pair_labels] - self.detections.alpha[self.pair_detections]
        self.similarities = (1 + np.cos(angle_errors)) / 2

    def valid_labels(self, name: str) -> Array:
        """`[3 levels, labels]` bool: those of the class that a detector must find."""
        labels = self.labels
        return (
            (labels.names == name)
            & (_pixel_heights(labels) > MIN_HEIGHT[:, None])
            & (labels.occluded <= MAX_OCCLUSION[:, None])
            & (labels.truncated <= MAX_TRUNCATION[:, None])
        )

    def rows(self, name: str) -> Iterator[Row]:
        """The class's rows of the report: the official thresholds first, and then the loose ones."""
        has_alpha = len(self.detections) == 0 or (self.detections.alpha != _UNKNOWN_ALPHA).any()
        for loose in (False, True):
            for kind in self.overlaps:
                min_overlap = MIN_OVERLAP[name].threshold(kind, loose)
                precision, similarity = self._curves(name, kind, min_overlap)
                yield Row(name, kind, min_overlap, loose, precision)
                if kind == "image" and has_alpha:
                    yield Row(name, "aos", min_overlap, loose, similarity)

    def _curves(self, name: str, kind: str, min_overlap: float) -> Array:
        """`[2, 3 levels, 41 recalls]`: precision and orientation similarity, each at its best from that recall on."""
        is_of_class = self.detections.names == name
        heights = np.abs(_pixel_heights(self.detections))
        label_takes_part = np.isin(self.labels.names, [name, _NEIGHBOURING_CLASS.get(name, name)])
        overlaps_enough = label_takes_part[self.pair_labels] & (self.overlaps[kind] > min_overlap)

        curves = np.zeros((2, len(LEVELS), RECALL_STEPS + 1))
        for level, label_is_valid in enumerate(self.valid_labels(name)):
            # The benchmark lets a small detection of any class use up a label.
            is_small = heights < MIN_HEIGHT[level]
            pairs = overlaps_enough & (is_of_class | is_small)[self.pair_detections]
            detection_is_valid = is_of_class & ~is_small

            can_be_false = detection_is_valid
            if kind == "image":  # unlabelled regions have no box in space
                can_be_false = detection_is_valid & (self.dont_care_shares <= min_overlap)
            curves[:, level] = self._level_curves(kind, pairs, label_is_valid, detection_is_valid, can_be_false)
        return np.maximum.accumulate(curves[..., ::-1], axis=-1)[..., ::-1]

    def _level_curves(
        self, kind: str, pairs: Array, label_is_valid: Array, detection_is_valid: Array, can_be_false: Array
    ) -> Array:
        """`[2, 41 recalls]`: precision and orientation similarity, from the two rounds of matching over `pairs`."""
        pair_labels = self.pair_labels[pairs]
        pair_detections = self.pair_detections[pairs]
        overlaps = self.overlaps[kind][pairs]
        similarities = self.similarities[pairs]

        scores = true_positive_scores(pair_labels, pair_detections, label_is_valid, detection_is_valid, self.scores)
        descending_scores = np.sort(scores)[::-1].copy()

        curves = np.zeros((2, RECALL_STEPS + 1))
        for step, threshold in enumerate(score_thresholds(descending_scores, label_is_valid.sum())):
            is_free = self.scores >= threshold
            true_positives, similarity = count_true_positives(
                pair_labels, pair_detections, overlaps, similarities, label_is_valid, detection_is_valid, is_free
            )
            false_positives = np.sum(is_free & can_be_false)
            positives = max(1, true_positives + false_positives)
            curves[0, step] = true_positives / positives
            curves[1, step] = similarity / positives
        return curves


def _pixel_heights(objects: KittiObjects) -> Array:
    return objects.bbox[:, 3] - objects.bbox[:, 1]


def _intersect(rectangles_a: Array, rectangles_b: Array) -> Array:
    """Row by row, for rectangles `[N, 4]`: left, top, right, bottom. Where they miss, the result is inside out."""
    top_left = np.maximum(rectangles_a[:, :2], rectangles_b[:, :2])
    bottom_right = np.minimum(rectangles_a[:, 2:], rectangles_b[:, 2:])
    return np.hstack([top_left, bottom_right])


def _area(rectangles: Array) -> Array:
    """In square pixels; 0 for a rectangle that is inside out."""
    sides = rectangles[:, 2:] - rectangles[:, :2]
    return sides.clip(min=0).prod(1)


def _upright_boxes(objects: KittiObjects) -> torch.Tensor:
    """`[N, 7]` in the camera's frame, turned so that z is up. An IoU needs no calibration."""
    right, down, forward = objects.location.T
    length, height, width = objects.dimensions.T
    centre_height = height / 2 - down  # KITTI locates the bottom of a box
    boxes = np.column_stack([right, forward, centre_height, length, width, height, -objects.rotation_y])
    return torch.from_numpy(boxes)
