"""Detections in the terms of Argoverse 2's benchmark."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from pcdet.config.settings import Settings
from pcdet.console import track
from pcdet.datasets.argoverse2 import Argoverse2Source
from pcdet.errors import PcdetError
from pcdet.evaluation.argoverse2.files import evaluate_submission, region_test, write_submission
from pcdet.evaluation.argoverse2.metric import (
    CATEGORIES,
    MEAN,
    OFFICIAL_RANGE,
    Log,
    argoverse2_table,
    evaluate_argoverse2,
)
from pcdet.evaluation.argoverse2.region import Region, map_file
from pcdet.evaluation.matching import frame_of_each_box
from pcdet.evaluation.scorer import Scorer, Scores, check_class_names, register_benchmark
from pcdet.io.arrow import require_pyarrow
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

_OPENPCDET_RANGE = 200.0  # metres


class Argoverse2MetricSettings(Settings):
    """`EVALUATION` for Argoverse 2."""

    region_of_interest: bool = True
    """Whether only boxes near a drivable area count, as officially. That needs the logs' maps and poses."""


@register_benchmark("argoverse2")
class Argoverse2Scorer(Scorer):
    """The official metric, on the split's frames."""

    Settings = Argoverse2MetricSettings
    required_source = Argoverse2Source
    headline_name = f"{MEAN}/CDS"
    _unstated_eval_metric = ""

    source: Argoverse2Source
    settings: Argoverse2MetricSettings

    def __init__(self, source: Argoverse2Source, settings: Argoverse2MetricSettings) -> None:
        super().__init__(source, settings)
        check_class_names([name.upper() for name in source.class_names], CATEGORIES, "Argoverse 2")
        require_pyarrow()
        self._regions: dict[Path, Region] = {}
        if source.labelled and settings.region_of_interest:
            for name in source.infos.recordings.tolist():
                map_file(source.split_folder / name)

    def score(self, detections: Sequence[Boxes[Array]], folder: Path) -> Scores:
        """With OpenPCDet's `EVAL_METRIC: kitti`, the figures that it would give are added."""
        given_range = self.source.settings.evaluate_range
        metrics = evaluate_argoverse2(self._logs(detections), given_range or OFFICIAL_RANGE)
        table = argoverse2_table(metrics)
        if given_range not in (None, OFFICIAL_RANGE) or not self.settings.region_of_interest:
            table += "\nWith this EVALUATE_RANGE or REGION_OF_INTEREST, these are not the official figures"
        if self._eval_metric == "kitti":
            logs = map(_sweeps_with_both, self._logs(detections))
            theirs = evaluate_argoverse2(logs, given_range or _OPENPCDET_RANGE, only_labelled_categories=True)
            metrics |= {f"openpcdet/{key}": value for key, value in theirs.items()}
            table += f"\nOpenPCDet's way gives AP {theirs[f'{MEAN}/AP']:.3f} and CDS {theirs[f'{MEAN}/CDS']:.3f}"
        return Scores(metrics, table)

    def submit(self, detections: Sequence[Boxes[Array]], folder: Path) -> None:
        """Write `detections.feather`."""
        joined = self._joined(detections, np.arange(len(detections)))
        write_submission(folder / "detections.feather", joined, self.source.infos.recordings)

    @classmethod
    def score_files(cls, labels: Path, predictions: Path, split: Path | None, classes: Sequence[str] | None) -> Scores:
        """`labels` is the split's folder, and `predictions` is the submission."""
        if classes:
            raise PcdetError("the Argoverse 2 metric always has its 26 categories", fix="leave out --classes")
        metrics = evaluate_submission(labels, predictions, split)
        return Scores(metrics, argoverse2_table(metrics))

    def _logs(self, detections: Sequence[Boxes[Array]]) -> Iterator[Log]:
        infos = self.source.infos
        names = np.char.upper(infos.class_names)
        log_of_frame = infos.recording_numbers[self.source.rows]
        numbers = np.unique(log_of_frame).tolist()
        for number in track(numbers, "Scoring logs", len(numbers)):
            indices = np.flatnonzero(log_of_frame == number)
            rows = self.source.rows[indices]
            boxes, frames = infos.boxes_of(rows)
            labels = Boxes(
                infos.boxes[boxes, :7].astype(float), names=names[infos.classes[boxes]], times=infos.times[rows][frames]
            )
            yield Log(labels, self._joined(detections, indices), self._region_test(str(infos.recordings[number])))

    def _joined(self, detections: Sequence[Boxes[Array]], indices: Array) -> Boxes[Array]:
        """Those of some frames, with their `times` and `logs`, and their names in upper case."""
        frames = [detections[index].replace(boxes=detections[index].boxes[:, :7]) for index in indices.tolist()]
        joined = Boxes.concatenate(frames)
        rows = self.source.rows[indices][frame_of_each_box(frames)]
        infos = self.source.infos
        return joined.replace(
            boxes=joined.boxes.astype(float),
            names=np.char.upper(joined.names),
            times=infos.times[rows],
            logs=infos.recording_numbers[rows],
        )

    def _region_test(self, log_id: str) -> Callable[[Boxes[Array]], Array]:
        if not self.settings.region_of_interest:
            return lambda objects: np.ones(len(objects), bool)
        folder = self.source.split_folder / log_id
        if folder not in self._regions:
            self._regions[folder] = Region(folder)
        return region_test(folder, self._regions[folder])


def _sweeps_with_both(log: Log) -> Log:
    """OpenPCDet scores only the sweeps that have both labels and detections."""
    times = np.intersect1d(log.labels.times, log.detections.times)
    labels = log.labels[np.isin(log.labels.times, times)]
    return log._replace(labels=labels, detections=log.detections[np.isin(log.detections.times, times)])
