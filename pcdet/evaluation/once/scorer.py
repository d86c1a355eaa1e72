"""Detections in the terms of ONCE's benchmark."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pcdet.console import log
from pcdet.datasets.once import OnceSource
from pcdet.errors import DataError, PcdetError, first_few
from pcdet.evaluation.once.files import evaluate_result_file, listed_frames, write_submission
from pcdet.evaluation.once.metric import CLASSES, OnceMetric, evaluate_once, once_table
from pcdet.evaluation.scorer import Scorer, Scores, check_class_names, register_benchmark
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array


@register_benchmark("once")
class OnceScorer(Scorer):
    """The official metric, on the split's frames."""

    Settings = OnceMetric
    required_source = OnceSource
    headline_name = "AP_mean/overall"

    source: OnceSource
    settings: OnceMetric

    def __init__(self, source: OnceSource, settings: OnceMetric) -> None:
        super().__init__(source, settings)
        known = CLASSES if settings.separate_vehicles else (*CLASSES, "Vehicle")
        check_class_names(source.class_names, known, "ONCE")
        self._submitted_frames = self._frames_to_submit()

    def score(self, detections: Sequence[Boxes[Array]], folder: Path) -> Scores:
        labels = [Boxes(boxes, names=names) for boxes, names in map(self.source.load_labels, range(len(self.source)))]
        metrics = evaluate_once(labels, detections, self.settings)
        return Scores(metrics, once_table(metrics))

    def records(self, detections: Sequence[Boxes[Array]]) -> list[dict[str, Any]]:
        """With the boxes under `boxes_3d` too."""
        return [record | {"boxes_3d": record["boxes_lidar"]} for record in super().records(detections)]

    def submit(self, detections: Sequence[Boxes[Array]], folder: Path) -> None:
        """Write `result.zip`."""
        by_id = dict(zip(self.source.frame_ids, detections, strict=True))
        write_submission(folder / "result.zip", {frame_id: by_id[frame_id] for frame_id in self._submitted_frames})

    @classmethod
    def score_files(cls, labels: Path, predictions: Path, split: Path | None, classes: Sequence[str] | None) -> Scores:
        """`labels` is the data set's folder, and `predictions` a `result.pkl`. All five `classes` score them apart."""
        if classes and sorted(classes) != sorted(CLASSES):
            fix = f"leave out --classes, or give {' '.join(CLASSES)} to score the vehicles apart"
            raise PcdetError("the ONCE metric has three classes, or five", fix=fix)
        settings = OnceMetric.model_validate({"SEPARATE_VEHICLES": bool(classes)})
        metrics = evaluate_result_file(labels, predictions, split, settings)
        return Scores(metrics, once_table(metrics))

    def _frames_to_submit(self) -> list[str]:
        """The server pairs frames by their position, and scores only some of the test split's."""
        if self.source.labelled:
            return self.source.frame_ids
        if self.settings.example_submission is None:
            log.warning("The leaderboard takes only some frames: set EVALUATION.EXAMPLE_SUBMISSION (docs/once.md)")
            return self.source.frame_ids
        example = Path(self.settings.example_submission).expanduser()
        frame_ids = listed_frames(example)
        if missing := sorted(set(frame_ids) - set(self.source.frame_ids)):
            problem = (
                f"{len(missing)} of its frames are not in the split {self.source.split}: {first_few(missing):.200}"
            )
            raise DataError(problem, path=example, fix="download all of the test split")
        return frame_ids
