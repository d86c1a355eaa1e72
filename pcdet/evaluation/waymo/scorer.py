"""Detections in the terms of Waymo's benchmark."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pcdet.config.settings import Settings
from pcdet.console import log
from pcdet.datasets.box_points import box_masks
from pcdet.datasets.waymo import WaymoSource
from pcdet.errors import DataError, PcdetError
from pcdet.evaluation.lidar.as_kitti import KittiStyleMetric
from pcdet.evaluation.matching import frame_of_each_box
from pcdet.evaluation.scorer import Scorer, Scores, check_class_names, register_benchmark
from pcdet.evaluation.waymo.files import evaluate_objects_file, labels_of
from pcdet.evaluation.waymo.metric import MEAN, evaluate_waymo, waymo_table
from pcdet.io.waymo.messages import CLASSES
from pcdet.io.waymo.objects import WaymoObjects, write_detections, write_submission
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

_KITTI_NAMES = {"Vehicle": "Car", "Pedestrian": "Pedestrian", "Cyclist": "Cyclist"}
_DETECTION_TASK = 2
_ALL_LIDARS = 1
# What Waymo's own packer keeps.
_MIN_SUBMITTED_SCORE = 0.03
_MIN_SUBMITTED_SIDE = 1e-6


class SubmissionSettings(Settings):
    """`EVALUATION.SUBMISSION`: what Waymo's leaderboard asks about a method."""

    account: str
    """The e-mail address that is registered there."""

    method: str
    """A short name, unique among that account's submissions."""

    authors: tuple[str, ...] = ()
    """Their names."""

    affiliation: str = ""
    """That of the authors."""

    description: str = ""
    """A few sentences about the method."""

    link: str = ""
    """To its paper or its code."""


class WaymoMetricSettings(Settings):
    """`EVALUATION` for Waymo."""

    submission: SubmissionSettings | None = None
    """With this block, each evaluation also writes the archive that the leaderboard takes."""


@register_benchmark("waymo")
class WaymoScorer(Scorer):
    """The official metric, in which a false detection that touches a no-label zone is excused."""

    Settings = WaymoMetricSettings
    required_source = WaymoSource
    headline_name = f"{MEAN}_LEVEL_2/APH"
    _unstated_eval_metric = ""

    source: WaymoSource
    settings: WaymoMetricSettings

    def __init__(self, source: WaymoSource, settings: WaymoMetricSettings) -> None:
        super().__init__(source, settings)
        check_class_names(source.class_names, CLASSES[1:], "Waymo")
        self._frames_without_zones: set[int] = set()  # their scans need not be read again
        if not source.labelled and settings.submission is None:
            log.warning("For the leaderboard's archive, set EVALUATION.SUBMISSION.ACCOUNT and METHOD (docs/waymo.md)")

    def score(self, detections: Sequence[Boxes[Array]], folder: Path) -> Scores:
        """With OpenPCDet's `EVAL_METRIC: waymo` or `kitti`, the figures that it would give are added."""
        labels = labels_of(self.source.infos, self.source.rows)
        objects = _as_objects(detections)
        in_zone = self._in_no_label_zone(detections)
        metrics = evaluate_waymo(labels, objects._replace(in_no_label_zone=in_zone))
        table = waymo_table(metrics)

        if self._eval_metric == "waymo":
            theirs = metrics
            if in_zone.any():
                theirs = evaluate_waymo(labels, objects)
            metrics = metrics | {f"openpcdet/{key}": value for key, value in theirs.items() if key.startswith("OBJECT")}
            table += f"\nOpenPCDet, which excuses nothing in no-label zones, gives {theirs[self.headline_name]:.4f}"
        if self._eval_metric == "kitti":
            names = {name: _KITTI_NAMES[name] for name in self.source.class_names if name in _KITTI_NAMES}
            frames = map(self.source.load_labels, range(len(self.source)))
            report = KittiStyleMetric(names).evaluate([Boxes(boxes, names=own) for boxes, own in frames], detections)
            metrics |= report.metrics()
            table = f"As KITTI objects, all of them easy:\n{report}\n\n{table}"
        return Scores(metrics, table)

    def records(self, detections: Sequence[Boxes[Array]]) -> list[dict[str, Any]]:
        """With each frame's context name and timestamp under `metadata` too."""
        records = super().records(detections)
        for index, record in enumerate(records):
            name, timestamp = self.source.frame_key(index)
            record["metadata"] = {"context_name": name, "timestamp_micros": timestamp}
        return records

    def submit(self, detections: Sequence[Boxes[Array]], folder: Path) -> None:
        """Write `predictions.bin`, and with EVALUATION.SUBMISSION `submission.tar.gz`."""
        keys = [self.source.frame_key(index) for index in range(len(self.source))]
        objects = _as_objects(detections)._replace(in_no_label_zone=self._in_no_label_zone(detections))
        write_detections(folder / "predictions.bin", objects, keys)

        submission = self.settings.submission
        if submission is None:
            return
        kept = objects.take((objects.scores >= _MIN_SUBMITTED_SCORE) & np.isfinite(objects.boxes).all(axis=1))
        kept.boxes[:, 3:6] = kept.boxes[:, 3:6].clip(min=_MIN_SUBMITTED_SIDE)
        sequence = self.source.settings.sequence_config
        write_submission(
            folder / "submission.tar.gz",
            kept,
            keys,
            task=_DETECTION_TASK,
            sensors=_ALL_LIDARS,
            past_frames=sequence.enabled * sequence.earlier_scans,
            future_frames=0,
            types=[CLASSES.index(name) for name in self.source.class_names],
            **submission.model_dump(include=set(SubmissionSettings.model_fields)),
        )

    @classmethod
    def score_files(cls, labels: Path, predictions: Path, split: Path | None, classes: Sequence[str] | None) -> Scores:
        """`labels` is an `Objects` file or the data's folder, and `predictions` is an `Objects` file."""
        if classes:
            raise PcdetError("the Waymo metric always has its four types", fix="leave out --classes")
        metrics = evaluate_objects_file(labels, predictions, split)
        return Scores(metrics, waymo_table(metrics))

    def _in_no_label_zone(self, detections: Sequence[Boxes[Array]]) -> Array:
        """`[N]` bool: whether each box holds a point that is flagged as in such a zone."""
        flags = [np.zeros(len(frame), bool) for frame in detections]

        def flag(index: int) -> None:
            try:
                points = self.source.zone_points(index)
            except DataError:  # the loader has reported it
                return
            if len(points) == 0:
                self._frames_without_zones.add(index)
                return
            flags[index][:] = [mask.any() for mask in box_masks(points, detections[index].boxes)]

        indices = [index for index, frame in enumerate(detections) if len(frame)]
        indices = [index for index in indices if index not in self._frames_without_zones]
        list(self.source.map_frames(flag, indices, "Finding no-label zones"))
        return np.concatenate(flags)


def _as_objects(detections: Sequence[Boxes[Array]]) -> WaymoObjects:
    """Raw scores go through a sigmoid, since the metric's cut-offs are from 0 to 1."""
    joined = Boxes.concatenate([frame.replace(boxes=frame.boxes[:, :7]) for frame in detections])
    scores = joined.scores.astype(np.float32)
    if (scores > 1).any():
        scores = torch.from_numpy(scores).sigmoid().numpy()
    types = np.zeros(len(joined), np.int8)
    for number, name in enumerate(CLASSES):
        types[joined.names == name] = number
    frames = frame_of_each_box(detections).astype(np.int32)
    empty = WaymoObjects.zeros(len(joined))
    return empty._replace(frames=frames, types=types, boxes=joined.boxes.astype(float), scores=scores)
