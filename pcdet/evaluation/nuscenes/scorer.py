"""Detections in the nuScenes benchmark's terms: in the global frame, with a velocity and an attribute."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcdet.config.settings import Settings
from pcdet.datasets.nuscenes import NuScenesSource
from pcdet.errors import ConfigError, PcdetError
from pcdet.evaluation.matching import frame_of_each_box
from pcdet.evaluation.nuscenes.files import evaluate_result_file
from pcdet.evaluation.nuscenes.metric import evaluate_nuscenes
from pcdet.evaluation.scorer import USE_LIDAR_METRIC, Scorer, Scores, check_class_names, register_benchmark
from pcdet.io.nuscenes_boxes import CLASSES, MAX_BOXES, GlobalBoxes, write_results
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array, quaternions, turns_about_z


class _Attributes(NamedTuple):
    at_rest: str
    moving: str

    def choose(self, is_moving: bool) -> str:
        if is_moving:
            return self.moving
        return self.at_rest


# A LiDAR detector predicts no attribute, so it is guessed from the speed.
_ATTRIBUTES = {
    "car": _Attributes("vehicle.parked", "vehicle.moving"),
    "truck": _Attributes("vehicle.parked", "vehicle.moving"),
    "bus": _Attributes("vehicle.stopped", "vehicle.moving"),
    "trailer": _Attributes("vehicle.parked", "vehicle.moving"),
    "construction_vehicle": _Attributes("vehicle.parked", "vehicle.moving"),
    "pedestrian": _Attributes("pedestrian.standing", "pedestrian.moving"),
    "motorcycle": _Attributes("cycle.without_rider", "cycle.with_rider"),
    "bicycle": _Attributes("cycle.without_rider", "cycle.with_rider"),
    "traffic_cone": _Attributes("", ""),
    "barrier": _Attributes("", ""),
}
_MOVING_SPEED = 0.2  # metres per second


@register_benchmark("nuscenes")
class NuScenesScorer(Scorer):
    """The official nuScenes metric. It takes the poses from the source's `infos`, and the labels from the tables."""

    required_source = NuScenesSource
    headline_name = "NDS"

    source: NuScenesSource

    def __init__(self, source: NuScenesSource, settings: Settings) -> None:
        super().__init__(source, settings)
        if len(source.rows) != len(source):
            problem = f"{type(source).__name__} has {len(source)} frames, but the poses of {len(source.rows)}"
            raise ConfigError(problem, fix=f"choose frames with a list of scenes; or {USE_LIDAR_METRIC}")
        check_class_names(source.class_names, CLASSES, "nuScenes")
        if source.labelled:
            catalogue = source.catalogue()  # the info files of OpenPCDet lack attributes and bicycle racks
            rows = catalogue.rows_of(source.frame_ids, source.root)
            self._labels = catalogue.labels_of(rows)
            self._ego_positions = catalogue.ego_positions[rows]

    def score(self, detections: Sequence[Boxes[Array]], folder: Path) -> Scores:
        report = evaluate_nuscenes(self._labels, self._in_global_frame(detections), self._ego_positions)
        return Scores(report.metrics(), str(report))

    def records(self, detections: Sequence[Boxes[Array]]) -> list[dict[str, Any]]:
        """With each sample's token under `metadata` too."""
        records = super().records(detections)
        for record in records:
            record["metadata"] = {"token": record["frame_id"]}
        return records

    def submit(self, detections: Sequence[Boxes[Array]], folder: Path) -> None:
        """Write `results_nusc.json`."""
        write_results(folder / "results_nusc.json", self.source.frame_ids, self._in_global_frame(detections))

    @classmethod
    def score_files(cls, labels: Path, predictions: Path, split: Path | None, classes: Sequence[str] | None) -> Scores:
        """`labels` is the folder of the tables, and `predictions` is a result file."""
        if classes:
            raise PcdetError("the nuScenes metric always has its ten classes", fix="leave out --classes")
        report = evaluate_result_file(labels, predictions, split)
        return Scores(report.metrics(), str(report))

    def _in_global_frame(self, detections: Sequence[Boxes[Array]]) -> GlobalBoxes:
        frames = [_submittable(frame) for frame in detections]
        samples = frame_of_each_box(frames)
        joined = Boxes.concatenate(frames)
        boxes = joined.boxes

        global_from_lidar = self.source.infos.global_from_lidar[self.source.rows][samples]
        rotations = global_from_lidar[:, :3, :3]
        translations = global_from_lidar[:, :3, 3]
        velocities = np.einsum("nij,nj->ni", rotations[:, :2, :2], boxes[:, 7:9])
        return GlobalBoxes(
            samples,
            joined.names,
            translation=np.einsum("nij,nj->ni", rotations, boxes[:, :3]) + translations,
            size=boxes[:, [4, 3, 5]],  # nuScenes gives the width first
            rotation=quaternions(rotations @ turns_about_z(boxes[:, 6])),
            velocity=velocities,
            attributes=_guess_attributes(joined.names, velocities),
            scores=joined.scores.astype(float),
        )


def _submittable(frame: Boxes[Array]) -> Boxes[Array]:
    """The best boxes, as many as the benchmark allows, in float64 and with a velocity of 0 if the model gives none."""
    best_rows = np.argsort(-frame.scores, kind="stable")[:MAX_BOXES]
    best = frame[np.sort(best_rows)]
    missing_columns = 9 - best.boxes.shape[1]
    return best.replace(boxes=np.pad(best.boxes.astype(float), ((0, 0), (0, missing_columns))))


def _guess_attributes(names: Array, velocities: Array) -> Array:
    """`[N]` str, for boxes of the classes `[N]` with the velocities `[N, 2]`."""
    is_moving = np.linalg.norm(velocities, axis=1) > _MOVING_SPEED
    attributes = [_ATTRIBUTES[name].choose(moving) for name, moving in zip(names, is_moving.tolist(), strict=True)]
    return np.array(attributes, str)
