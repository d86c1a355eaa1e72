"""Scores in the LiDAR frame, for data without a benchmark of its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pcdet.datasets.kitti.camera import Camera
from pcdet.datasets.scene import within
from pcdet.datasets.source import Source
from pcdet.evaluation import KittiObjects, KittiReport, LidarMetric, evaluate_kitti, evaluate_lidar
from pcdet.evaluation.kitti.metric import check_classes
from pcdet.evaluation.lidar.curves import draw_curves
from pcdet.evaluation.scorer import Scorer, Scores
from pcdet.structures.boxes import FrameBoxes

_AXES_ONLY = Camera(np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]), np.eye(3, 4), np.ones(2))


class LidarScorer(Scorer):
    """Labels whose centre is outside the range in x or y do not count: the model is not shown them."""

    headline_name = "mAP"

    def __init__(self, source: Source, settings: LidarMetric, kitti_names: Mapping[str, str]) -> None:
        super().__init__(source)
        settings.check_classes(source.class_names)
        self._settings = settings
        self._kitti_names = {name: kitti_names[name] for name in source.class_names if name in kitti_names}
        check_classes(list(self._kitti_names.values()), "or remove DATA_CONFIG.MAP_CLASS_TO_KITTI")

    def score(self, detections: Sequence[FrameBoxes], folder: Path) -> Scores:
        source, labels, outside = self.source, [], 0
        stored = [FrameBoxes(*source.labels(index)) for index in range(len(source))]
        for boxes, names, _ in stored:
            inside = within(boxes, source.settings.point_cloud_range, axes=2)
            labels.append(FrameBoxes(boxes[inside], names[inside]))
            outside += int(np.isin(names[~inside], source.class_names).sum())
        report = evaluate_lidar(labels, detections, source.class_names, self._settings)
        draw_curves(report, folder / "precision_recall.png")
        metrics, table = report.metrics() | {"labels/outside_range": outside}, str(report)
        table += f"\n{outside} labels are outside POINT_CLOUD_RANGE, and were not counted" * bool(outside)
        if self._kitti_names:
            kitti = self._as_kitti(stored, detections)
            metrics, table = metrics | kitti.metrics(), f"As KITTI objects, all of them easy:\n{kitti}\n\n{table}"
        return Scores(metrics, table)

    def headline(self, metrics: dict[str, float]) -> float:
        return metrics["mAP"]

    def _as_kitti(self, labels: Sequence[FrameBoxes], detections: Sequence[FrameBoxes]) -> KittiReport:
        """What OpenPCDet reports for custom data, less the image's rows, which would mean nothing."""

        def convert(frame: FrameBoxes) -> KittiObjects:
            count, names = len(frame.names), np.array([self._kitti_names.get(name, "") for name in frame.names], str)
            objects = _AXES_ONLY.objects(frame.boxes, names, np.zeros(count) if frame.scores is None else frame.scores)
            return KittiObjects.from_fields(**objects.fields() | {"bbox": np.tile([0, 0, 50, 50], (count, 1))})

        classes = list(dict.fromkeys(self._kitti_names.values()))
        report = evaluate_kitti(list(map(convert, labels)), list(map(convert, detections)), classes)
        return KittiReport([row for row in report.rows if row.kind in ("3d", "bev")], report.label_counts)
