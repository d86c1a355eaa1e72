"""Scores in the LiDAR frame, for data without a benchmark of its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.datasets import Source
from pcdet.datasets.scene import within
from pcdet.evaluation.lidar.as_kitti import KittiStyleMetric
from pcdet.evaluation.lidar.files import read_evaluated_frames
from pcdet.evaluation.lidar.metric import evaluate_lidar
from pcdet.evaluation.lidar.plot import draw_curves
from pcdet.evaluation.lidar.settings import LidarMetric
from pcdet.evaluation.report.page import EvaluatedFrames
from pcdet.evaluation.scorer import Scorer, Scores, register_benchmark
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array


@register_benchmark("lidar")
class LidarScorer(Scorer):
    """The metric in the LiDAR frame, which needs only a source's labels.

    Labels whose centre is outside the range in x or y do not count: the model is not shown them.
    """

    Settings = LidarMetric
    headline_name = "mAP"

    settings: LidarMetric

    def __init__(self, source: Source, settings: LidarMetric) -> None:
        super().__init__(source, settings)
        settings.check_classes(source.class_names)
        self._kitti_style: KittiStyleMetric | None = None

    @classmethod
    def from_config(cls, source: Source, evaluation: Mapping[str, Any], eval_metric: str) -> "LidarScorer":
        """With `EVAL_METRIC: kitti`, the classes of MAP_CLASS_TO_KITTI are also scored as OpenPCDet does."""
        scorer = super().from_config(source, evaluation, eval_metric)
        mapping = source.settings.kitti_names
        kitti_names = {name: mapping[name] for name in source.class_names if name in mapping}
        if eval_metric == "kitti" and kitti_names:
            scorer._kitti_style = KittiStyleMetric(kitti_names)
        return scorer

    def score(self, detections: Sequence[Boxes[Array]], folder: Path) -> Scores:
        """It also draws `precision_recall.png`."""
        labels = []
        for index in range(len(self.source)):
            boxes, names = self.source.load_labels(index)
            labels.append(Boxes(boxes, names=names))
        labels_in_range, num_outside = self._within_range(labels)

        report = evaluate_lidar(labels_in_range, detections, self.source.class_names, self.settings)
        draw_curves(report, folder / "precision_recall.png")
        metrics = report.metrics() | {"labels/outside_range": num_outside}
        table = str(report)
        if num_outside:
            table += f"\n{num_outside} labels are outside POINT_CLOUD_RANGE, and were not counted"

        if self._kitti_style is not None:
            kitti_report = self._kitti_style.evaluate(labels, detections)
            metrics |= kitti_report.metrics()
            table = f"As KITTI objects, all of them easy:\n{kitti_report}\n\n{table}"
        return Scores(metrics, table)

    @classmethod
    def score_files(cls, labels: Path, predictions: Path, split: Path | None, classes: Sequence[str] | None) -> Scores:
        """Any labels against any predictions, as `read_evaluated_frames` pairs them."""
        return cls.score_frames(read_evaluated_frames(labels, predictions, split, classes))

    @staticmethod
    def score_frames(frames: EvaluatedFrames) -> Scores:
        """With the default thresholds, and no limit on the range."""
        report = evaluate_lidar(frames.labels, frames.detections, frames.class_names)
        return Scores(report.metrics(), str(report))

    def _within_range(self, labels: Sequence[Boxes[Array]]) -> tuple[list[Boxes[Array]], int]:
        """Each frame's labels that are in the range, and how many labels of the classes are not."""
        kept = []
        num_outside = 0
        for frame in labels:
            is_inside = within(frame.boxes, self.source.settings.point_cloud_range, axes=2)
            kept.append(frame[is_inside])
            num_outside += int(np.isin(frame.names[~is_inside], self.source.class_names).sum())
        return kept, num_outside
