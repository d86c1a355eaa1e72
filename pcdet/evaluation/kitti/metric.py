"""The official KITTI metric: AP by image, bird's-eye and 3D overlap, and orientation similarity (AOS)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pcdet.errors import ConfigError
from pcdet.evaluation.kitti.matching import RECALL_STEPS, matched_scores, score_thresholds, tally
from pcdet.evaluation.matching import same_frame_pairs
from pcdet.io.kitti_labels import DONT_CARE, MAX_OCCLUSION, MAX_TRUNCATION, MIN_HEIGHT, KittiObjects
from pcdet.ops import boxes_iou_3d, boxes_iou_bev
from pcdet.structures.geometry import Array

LEVELS = ("easy", "moderate", "hard")
# The IoU that a match must exceed: (official, loose in the image, loose in BEV and 3D).
MIN_OVERLAP = {
    "Car": (0.7, 0.7, 0.5),
    "Pedestrian": (0.5, 0.5, 0.25),
    "Cyclist": (0.5, 0.5, 0.25),
    "Van": (0.7, 0.7, 0.5),
    "Person_sitting": (0.5, 0.5, 0.25),
    "Truck": (0.7, 0.5, 0.5),
}
_LOOKALIKE = {"Car": "Van", "Pedestrian": "Person_sitting"}  # finding one is neither right nor wrong
_NO_ALPHA = -10


@dataclass(frozen=True)
class Row:
    name: str
    kind: str  # 3d, bev, image or aos
    min_overlap: float
    loose: bool
    precision: Array  # [3 levels, 41 recalls]

    def averages(self) -> dict[str, Array]:
        """Per level, from 0 to 100."""
        return {"R40": 100 * self.precision[:, 1:].mean(1), "R11": 100 * self.precision[:, ::4].mean(1)}


@dataclass(frozen=True)
class KittiReport:
    rows: list[Row]
    label_counts: dict[str, list[int]]  # per class and level

    def metrics(self) -> dict[str, float]:
        """Flat, with keys like `Car_3d/moderate_R40`, `Car_3d/moderate_R11` and `Car_3d_loose/moderate_R40`."""
        return {
            f"{row.name}_{row.kind}{'_loose' * row.loose}/{level}_{recalls}": float(value)
            for row in self.rows
            for recalls, values in row.averages().items()
            for level, value in zip(LEVELS, values, strict=True)
        }

    def __str__(self) -> str:
        heading = "".join(f"{level:>10}" for level in LEVELS)
        lines = [f"{'':26}{'AP at 40 recalls':>30}{'AP at 11 recalls':>33}", f"{'IoU':>26}{heading}   {heading}"]
        official = {(row.name, row.kind, row.min_overlap) for row in self.rows if not row.loose}
        for row in self.rows:
            if not row.loose or (row.name, row.kind, row.min_overlap) not in official:
                figures = ("".join(f"{value:10.2f}" for value in values) for values in row.averages().values())
                lines.append(f"{row.name:15}{row.kind:6}{row.min_overlap:5.2f}{'   '.join(figures)}")
        for name, counts in self.label_counts.items():
            if min(counts) <= RECALL_STEPS:
                lines.append(
                    f"Note: {name} has only {'/'.join(map(str, counts))} easy/moderate/hard labels. "
                    "With fewer than 41, even a perfect detector scores under 100."
                )
        return "\n".join(lines)


def check_classes(class_names: Sequence[str], other_fix: str = "") -> None:
    if unknown := [name for name in class_names if name not in MIN_OVERLAP]:
        problem = f"the KITTI metric has no class {', '.join(unknown)}"
        raise ConfigError(problem, fix=f"use some of {', '.join(MIN_OVERLAP)}; {other_fix}".rstrip("; "))


def evaluate_kitti(
    labels: Sequence[KittiObjects], detections: Sequence[KittiObjects], class_names: Sequence[str]
) -> KittiReport:
    """`labels` and `detections` have one entry for each frame."""
    check_classes(class_names)
    if len(labels) != len(detections):
        raise ValueError(f"{len(labels)} frames of labels do not go with {len(detections)} of detections")
    frames = _Frames(labels, detections)
    rows = [row for name in class_names for row in frames.rows(name)]
    return KittiReport(rows, {name: frames.counted_labels(name).sum(1).tolist() for name in class_names})


class _Frames:
    """All frames as one, with the overlaps of each label and each detection of its frame."""

    def __init__(self, labels: Sequence[KittiObjects], detections: Sequence[KittiObjects]) -> None:
        self.labels, self.detections = KittiObjects.concatenate(labels), KittiObjects.concatenate(detections)
        self.scores = np.ascontiguousarray(self.detections.score)
        frames = (np.arange(len(side)).repeat([len(frame) for frame in side]) for side in (labels, detections))
        label, detection = same_frame_pairs(*frames)
        ours, theirs = self.labels.bbox[label], self.detections.bbox[detection]
        shared = _area(np.hstack([np.maximum(ours, theirs)[:, :2], np.minimum(ours, theirs)[:, 2:]]))

        # The largest share of each detection that lies in one unlabelled region.
        self.excused = np.zeros(len(self.detections))
        region = (self.labels.names == DONT_CARE)[label] & (shared > 0)
        np.maximum.at(self.excused, detection[region], shared[region] / _area(theirs[region]))

        boxes = _upright_boxes(self.labels)[label], _upright_boxes(self.detections)[detection]
        overlaps = {
            "3d": boxes_iou_3d(*boxes, aligned=True).numpy(),
            "bev": boxes_iou_bev(*boxes, aligned=True).numpy(),
            "image": shared / np.maximum(_area(ours) + _area(theirs) - shared, 1e-12),
        }
        touching = (overlaps["bev"] > 0) | (shared > 0)
        self.label, self.detection = label[touching], detection[touching]
        self.overlaps = {kind: values[touching] for kind, values in overlaps.items()}
        self.similarities = (1 + np.cos(self.labels.alpha[self.label] - self.detections.alpha[self.detection])) / 2

    def counted_labels(self, name: str) -> Array:
        """`[3 levels, labels]`: those that a detector must find."""
        labels = self.labels
        return (
            (labels.names == name)
            & (labels.bbox[:, 3] - labels.bbox[:, 1] > MIN_HEIGHT[:, None])
            & (labels.occluded <= MAX_OCCLUSION[:, None])
            & (labels.truncated <= MAX_TRUNCATION[:, None])
        )

    def rows(self, name: str) -> Iterator[Row]:
        official, loose_image, loose = MIN_OVERLAP[name]
        has_alpha = len(self.detections) == 0 or (self.detections.alpha != _NO_ALPHA).any()
        for is_loose in (False, True):
            for kind in self.overlaps:
                limit = official if not is_loose else loose_image if kind == "image" else loose
                precision, similarity = self._curves(name, kind, limit)
                yield Row(name, kind, limit, is_loose, precision)
                if kind == "image" and has_alpha:
                    yield Row(name, "aos", limit, is_loose, similarity)

    def _curves(self, name: str, kind: str, limit: float) -> Array:
        """`[2, 3 levels, 41 recalls]`: precision and orientation similarity, each at its best from that recall on."""
        curves = np.zeros((2, len(LEVELS), RECALL_STEPS + 1))
        own, height = self.detections.names == name, np.abs(self.detections.bbox[:, 3] - self.detections.bbox[:, 1])
        near = np.isin(self.labels.names, [name, _LOOKALIKE.get(name, name)])[self.label] & (
            self.overlaps[kind] > limit
        )
        for level, label_counts in enumerate(self.counted_labels(name)):
            # The benchmark lets a small detection of any class use up a label.
            small = height < MIN_HEIGHT[level]
            pairs, counts = near & (own | small)[self.detection], (label_counts, own & ~small)
            ends = self.label[pairs], self.detection[pairs]
            values = self.overlaps[kind][pairs], self.similarities[pairs]
            can_be_false = counts[1] & (self.excused <= limit) if kind == "image" else counts[1]
            scores = np.sort(matched_scores(*ends, *counts, self.scores))[::-1].copy()
            for step, threshold in enumerate(score_thresholds(scores, label_counts.sum())):
                free = self.scores >= threshold
                hits, similarity = tally(*ends, *values, *counts, free)
                curves[:, level, step] = np.array([hits, similarity]) / max(1, hits + np.sum(free & can_be_false))
        return np.maximum.accumulate(curves[..., ::-1], axis=-1)[..., ::-1]


def _area(outlines: Array) -> Array:
    return (outlines[:, 2:] - outlines[:, :2]).clip(min=0).prod(1)


def _upright_boxes(objects: KittiObjects) -> torch.Tensor:
    """`[N, 7]` in the camera's frame, turned so that z is up."""
    (x, y, z), (length, height, width) = objects.location.T, objects.dimensions.T
    return torch.from_numpy(np.column_stack([x, z, height / 2 - y, length, width, height, -objects.rotation_y]))
