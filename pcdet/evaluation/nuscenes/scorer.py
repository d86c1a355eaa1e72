"""Detections in the nuScenes benchmark's terms."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.datasets.nuscenes import NuScenesSource
from pcdet.errors import ConfigError
from pcdet.evaluation.nuscenes.metric import evaluate_nuscenes
from pcdet.evaluation.scorer import Scorer, Scores
from pcdet.io.nuscenes_boxes import CLASSES, MAX_BOXES, GlobalBoxes, write_results
from pcdet.structures.boxes import FrameBoxes
from pcdet.structures.geometry import Array, quaternions, turns_about_z

_MOVING_FROM = 0.2  # metres per second
_ATTRIBUTES = {  # at rest, and moving
    **dict.fromkeys(("car", "truck", "trailer", "construction_vehicle"), ("vehicle.parked", "vehicle.moving")),
    **dict.fromkeys(("bicycle", "motorcycle"), ("cycle.without_rider", "cycle.with_rider")),
    **dict.fromkeys(("barrier", "traffic_cone"), ("", "")),
    "bus": ("vehicle.stopped", "vehicle.moving"),
    "pedestrian": ("pedestrian.standing", "pedestrian.moving"),
}


class NuScenesScorer(Scorer):
    headline_name = "NDS"
    source: NuScenesSource

    def __init__(self, source: NuScenesSource) -> None:
        super().__init__(source)
        if unknown := [name for name in source.class_names if name not in CLASSES]:
            fix = f"use some of {', '.join(CLASSES)}; or set MODEL.POST_PROCESSING.EVAL_METRIC to lidar"
            raise ConfigError(f"the nuScenes metric has no class {', '.join(unknown)}", fix=fix)
        if source.labelled:  # the info files of OpenPCDet lack attributes and bicycle racks
            catalogue = source.catalogue()
            rows = catalogue.rows_of(source.frame_ids, source.root)
            self._labels, self._ego_positions = catalogue.labels_of(rows), catalogue.ego_positions[rows]

    def records(self, detections: Sequence[FrameBoxes]) -> list[dict[str, Any]]:
        return [record | {"metadata": {"token": record["frame_id"]}} for record in super().records(detections)]

    def submit(self, detections: Sequence[FrameBoxes], folder: Path) -> None:
        write_results(folder / "results_nusc.json", self.source.frame_ids, self._global(detections))

    def score(self, detections: Sequence[FrameBoxes], folder: Path) -> Scores:
        report = evaluate_nuscenes(self._labels, self._global(detections), self._ego_positions)
        return Scores(report.metrics(), str(report))

    def headline(self, metrics: dict[str, float]) -> float:
        return metrics["NDS"]

    def _global(self, detections: Sequence[FrameBoxes]) -> GlobalBoxes:
        frames = [_best(own) for own in detections]
        samples = np.arange(len(frames)).repeat([len(boxes) for boxes, _, _ in frames])
        boxes, names, scores = (np.concatenate(parts) for parts in zip(*frames, strict=True))
        poses = self.source.infos.global_from_lidar[self.source.rows][samples]
        turns = poses[:, :3, :3]
        velocity = np.einsum("nij,nj->ni", turns[:, :2, :2], boxes[:, 7:9])
        moving = (np.linalg.norm(velocity, axis=1) > _MOVING_FROM).tolist()
        return GlobalBoxes(
            samples,
            names,
            translation=np.einsum("nij,nj->ni", turns, boxes[:, :3]) + poses[:, :3, 3],
            size=boxes[:, [4, 3, 5]],
            rotation=quaternions(turns @ turns_about_z(boxes[:, 6])),
            velocity=velocity,
            attributes=np.array([_ATTRIBUTES[name][own] for name, own in zip(names, moving, strict=True)], str),
            scores=scores.astype(float),
        )


def _best(found: FrameBoxes) -> tuple[Array, Array, Array]:
    """As many as the benchmark allows, with a velocity of 0 if the model gives none."""
    boxes, scores = found.boxes.astype(float), np.asarray(found.scores)
    rows = np.sort(np.argsort(-scores, kind="stable")[:MAX_BOXES])
    return np.pad(boxes[rows], ((0, 0), (0, 9 - boxes.shape[1]))), found.names[rows], scores[rows]
