"""Runs a detector over the test frames, then saves and scores its detections."""

import pickle
import statistics
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pcdet.config.settings import parse_settings
from pcdet.console import ProgressBar, log
from pcdet.datasets.kitti import KittiSource
from pcdet.datasets.loading.frame_dataset import FrameDataset, LoadedBatch, Request
from pcdet.datasets.loading.workers import load_batches
from pcdet.datasets.nuscenes import NuScenesSource
from pcdet.datasets.scene import finite_points
from pcdet.datasets.source import Source
from pcdet.errors import ConfigError, first_few
from pcdet.evaluation import LidarMetric
from pcdet.evaluation.kitti.scorer import KittiScorer
from pcdet.evaluation.lidar.scorer import LidarScorer
from pcdet.evaluation.nuscenes.scorer import NuScenesScorer
from pcdet.evaluation.scorer import Scorer
from pcdet.inference.detection import as_arrays, detect
from pcdet.io.atomic import write_bytes, write_json
from pcdet.models import Detections, Detector
from pcdet.models.postprocess.selection import count_recalled
from pcdet.runtime.incidents import Incident
from pcdet.runtime.ranks import Ranks
from pcdet.structures.boxes import FrameBoxes
from pcdet.visualization.birds_eye import View, draw_views

_PREVIEWED_FRAMES, _PREVIEWED_SCORE = 3, 0.3
Found = list[Detections | None]  # for each frame; None if it was empty or failed


class Feed:
    """How an evaluation gets its batches. Training has a subclass, which watches over the loading."""

    def without(self) -> frozenset[str]:
        """The frames to leave out."""
        return frozenset()

    def open(
        self, samples: FrameDataset, requests: Iterable[Request], workers: int
    ) -> Generator[LoadedBatch, None, None]:
        return load_batches(samples, requests, workers)

    def next(self, batches: Iterator[LoadedBatch], frames: list[str]) -> LoadedBatch | None:
        """The batch of these frames, or None to give up."""
        return next(batches)


@dataclass
class Evaluator:
    model: Detector
    samples: FrameDataset
    batch_size: int  # for each rank
    workers: int = 0
    amp_dtype: torch.dtype | None = None
    metric: Mapping[str, Any] = field(default_factory=dict)  # the EVALUATION block
    timed: bool = False

    def __post_init__(self) -> None:
        self.source, self._seconds = self.samples.source, list[float]()
        self.scorer = _choose_scorer(self.source, self.model.settings.post_processing.eval_metric, self.metric)

    def detect_all(self, ranks: Ranks, report: Callable[[Incident], None], feed: Feed | None = None) -> Found | None:
        """Each rank takes its share, and all get the whole. None if `feed` gives up on any rank."""
        feed = feed or Feed()
        without = feed.without()
        own = range(ranks.rank, len(self.samples), ranks.world_size)
        requests = [Request(0, own[i : i + self.batch_size], without) for i in range(0, len(own), self.batch_size)]
        # As arrays, because gathering would pickle each tensor's storage on its own.
        arrays: dict[int, dict[str, np.ndarray]] | None = {}
        self.model.eval()
        self._seconds.clear()
        batches = feed.open(self.samples, requests, self.workers)
        with closing(batches), ProgressBar("Evaluating", len(requests)) as progress:
            for request in requests:
                loaded = feed.next(batches, self.samples.frames(request))
                if arrays is None or loaded is None:
                    arrays = None
                    break
                for incident in loaded.incidents:
                    report(incident)
                started = time.perf_counter()
                detections = detect(self.model, loaded.batch, report, self.amp_dtype) if loaded.batch else []
                self._seconds += [(time.perf_counter() - started) / len(detections)] if detections else []
                for position, found in zip(loaded.positions, detections, strict=True):
                    if found is not None:
                        arrays[position] = {key: np.asarray(value) for key, value in found.items()}
                progress.advance()
        everything: Found = [None] * len(self.samples)
        for share in ranks.gather(arrays):
            if share is None:
                return None
            for position, values in share.items():
                everything[position] = {key: torch.from_numpy(value) for key, value in values.items()}  # type: ignore[call-overload]
        return everything

    def score(self, found: Found, folder: Path) -> dict[str, float]:
        """Save the detections first, then log the table and write `metrics.json`."""
        source, detections = self.source, [as_arrays(own, self.source.class_names) for own in found]
        write_bytes(folder / "result.pkl", pickle.dumps(self.scorer.records(detections), protocol=4))
        self.scorer.submit(detections, folder / "final_result" / "data")
        missed = [frame for frame, own in zip(source.frame_ids, found, strict=True) if own is None]
        metrics: dict[str, float] = {"frames/total": len(found), "frames/empty_or_failed": len(missed)}
        if missed:
            log.warning(f"{len(missed)} frames were empty or failed, and count as no detections: {first_few(missed)}")
        if source.labelled:
            scores = self.scorer.score(detections, folder)
            metrics = scores.metrics | self._recall(detections) | metrics
            log.info(f"{len(found)} {'simulated ' * source.simulated}frames of {source.split}:\n{scores.table}")
        else:
            log.info(f"The split {source.split} has no labels, so there is no AP.")
        if self.timed and self._seconds:
            metrics["infer_time_ms"] = 1000 * statistics.median(self._seconds)
            log.info(f"The model took {metrics['infer_time_ms']:.1f} ms for a frame, as a median over the batches")
        write_json(folder / "metrics.json", metrics)
        log.info(f"Results are in {folder}")
        return metrics

    def draw(self, found: Found, path: Path) -> None:
        """A few frames, spread over the split."""
        usable = [index for index, own in enumerate(found) if own is not None]
        views = []
        for index in usable[:: max(1, len(usable) // _PREVIEWED_FRAMES)][:_PREVIEWED_FRAMES]:
            scene = self.source.scene(index, finite_points(self.source.points(index)))
            own = [np.asarray(values) for values in as_arrays(found[index], self.source.class_names)]
            shown = FrameBoxes(*(values[own[2] >= _PREVIEWED_SCORE] for values in own))
            views.append(View(f"frame {scene.frame_id}", scene.points, self._labels(index), shown))
        if views:
            kind = "Simulated frames" if self.source.simulated else "Frames"
            title = f"{kind} of {self.source.split}, with detections that score {_PREVIEWED_SCORE} or more"
            draw_views(views, self.model.layout.grid.point_range, title, path)
            log.info(f"A bird's-eye picture is in {path}")

    def _labels(self, index: int) -> FrameBoxes:
        boxes, names = self.source.labels(index)
        wanted = np.isin(names, self.source.class_names)
        return FrameBoxes(boxes[wanted], names[wanted])

    def _recall(self, detections: Sequence[FrameBoxes]) -> dict[str, float]:
        labels = [torch.from_numpy(self._labels(index).boxes) for index in range(len(detections))]
        boxes = [torch.from_numpy(own.boxes) for own in detections]
        counts = count_recalled(boxes, labels, self.model.settings.post_processing)
        total = max(1, counts.pop("gt"))
        return {f"recall/{name}": count / total for name, count in counts.items()}


def _choose_scorer(source: Source, eval_metric: str, block: Mapping[str, Any]) -> Scorer:
    """OpenPCDet's configs say `kitti` whatever the data set, and mean the data set's own."""
    official = {KittiSource: KittiScorer, NuScenesSource: NuScenesScorer}.get(type(source))
    if official and eval_metric != "lidar":
        if block:
            fix = "remove it, or set MODEL.POST_PROCESSING.EVAL_METRIC to lidar"
            raise ConfigError("EVALUATION does not apply to a benchmark's official metric", fix=fix)
        return official(source)
    kitti_names = getattr(source.settings, "map_class_to_kitti", {}) if eval_metric == "kitti" else {}
    return LidarScorer(source, parse_settings(LidarMetric, block, "EVALUATION"), kitti_names)
