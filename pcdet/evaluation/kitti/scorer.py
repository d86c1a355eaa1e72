"""Detections in the KITTI benchmark's terms."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pcdet.datasets.kitti import KittiSource
from pcdet.errors import PcdetError
from pcdet.evaluation import evaluate_kitti
from pcdet.evaluation.kitti.metric import check_classes
from pcdet.evaluation.scorer import Scorer, Scores
from pcdet.io.kitti_labels import NO_OBJECTS, KittiObjects, format_objects
from pcdet.structures.boxes import FrameBoxes


class KittiScorer(Scorer):
    headline_name = "mean moderate 3D AP"
    source: KittiSource

    def __init__(self, source: KittiSource) -> None:
        super().__init__(source)
        if source.labelled:
            check_classes(source.class_names, "or set MODEL.POST_PROCESSING.EVAL_METRIC to lidar")

    def _objects(self, detections: Sequence[FrameBoxes]) -> list[KittiObjects]:
        return [frame.camera.objects(*own) for frame, own in zip(self.source.infos, detections, strict=True)]  # type: ignore[arg-type]

    def records(self, detections: Sequence[FrameBoxes]) -> list[dict[str, Any]]:
        pairs = zip(super().records(detections), self._objects(detections), strict=True)
        return [record | objects.fields() for record, objects in pairs]

    def submit(self, detections: Sequence[FrameBoxes], folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for frame_id, objects in zip(self.source.frame_ids, self._objects(detections), strict=True):
                (folder / f"{frame_id}.txt").write_bytes(format_objects(objects, scored=True).encode())
        except OSError as error:
            problem = f"cannot write the results ({error.strerror})"
            raise PcdetError(problem, path=folder, fix="free some disk space") from error

    def score(self, detections: Sequence[FrameBoxes], folder: Path) -> Scores:
        labels = [frame.objects or NO_OBJECTS for frame in self.source.infos]
        report = evaluate_kitti(labels, self._objects(detections), self.source.class_names)
        return Scores(report.metrics(), str(report))

    def headline(self, metrics: dict[str, float]) -> float:
        return statistics.mean(metrics[f"{name}_3d/moderate_R40"] for name in self.source.class_names)
