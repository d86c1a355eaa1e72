"""Detections in the KITTI benchmark's terms: in the camera's frame, with a rectangle in the image."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pcdet.config.settings import Settings
from pcdet.datasets.kitti import KittiSource
from pcdet.errors import ConfigError, PcdetError
from pcdet.evaluation.kitti.files import evaluate_folders
from pcdet.evaluation.kitti.metric import check_classes, evaluate_kitti
from pcdet.evaluation.scorer import USE_LIDAR_METRIC, Scorer, Scores, register_benchmark
from pcdet.io.kitti_labels import NO_OBJECTS, KittiObjects, format_objects
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array


@register_benchmark("kitti")
class KittiScorer(Scorer):
    """The official KITTI metric. It takes each frame's calibration and stored labels from the source's `infos`."""

    required_source = KittiSource
    headline_name = "mean moderate 3D AP"

    source: KittiSource

    def __init__(self, source: KittiSource, settings: Settings) -> None:
        super().__init__(source, settings)
        if len(source.infos) != len(source):
            problem = f"{type(source).__name__} has {len(source)} frames, but the cameras of {len(source.infos)}"
            raise ConfigError(problem, fix=f"choose frames with a list in ImageSets; or {USE_LIDAR_METRIC}")
        if source.labelled:
            check_classes(source.class_names, f"or {USE_LIDAR_METRIC}")

    def score(self, detections: Sequence[Boxes[Array]], folder: Path) -> Scores:
        labels = [frame.objects or NO_OBJECTS for frame in self.source.infos]
        report = evaluate_kitti(labels, self._in_camera_frame(detections), self.source.class_names)
        return Scores(report.metrics(), str(report))

    def headline(self, metrics: Mapping[str, float]) -> float:
        """The moderate 3D AP, by which the benchmark ranks, as a mean over the classes."""
        return statistics.mean(metrics[f"{name}_3d/moderate_R40"] for name in self.source.class_names)

    def records(self, detections: Sequence[Boxes[Array]]) -> list[dict[str, Any]]:
        """With the fields of KITTI's label files too."""
        records = super().records(detections)
        for record, objects in zip(records, self._in_camera_frame(detections), strict=True):
            record.update(objects.fields())
        return records

    def submit(self, detections: Sequence[Boxes[Array]], folder: Path) -> None:
        """Write a text file for each frame."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for frame_id, objects in zip(self.source.frame_ids, self._in_camera_frame(detections), strict=True):
                text = format_objects(objects, scored=True)
                (folder / f"{frame_id}.txt").write_bytes(text.encode())
        except OSError as error:
            problem = f"cannot write the results ({error.strerror})"
            raise PcdetError(problem, path=folder, fix="free some disk space") from error

    @classmethod
    def score_files(cls, labels: Path, predictions: Path, split: Path | None, classes: Sequence[str] | None) -> Scores:
        """`labels` and `predictions` are folders with a text file for each frame."""
        report = evaluate_folders(labels, predictions, split, classes)
        return Scores(report.metrics(), str(report))

    def _in_camera_frame(self, detections: Sequence[Boxes[Array]]) -> list[KittiObjects]:
        return [
            info.camera.objects(frame.boxes, frame.names, frame.scores)
            for info, frame in zip(self.source.infos, detections, strict=True)
        ]
