"""Runs a detector over the test frames, then saves and scores its detections."""

import pickle
import statistics
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from pcdet.console import ProgressBar, log
from pcdet.datasets.loading.frame_dataset import FrameDataset, LoadedBatch, Request
from pcdet.datasets.loading.workers import load_batches
from pcdet.datasets.scene import within
from pcdet.errors import first_few
from pcdet.evaluation.benchmarks import build_scorer
from pcdet.evaluation.report.page import EvaluatedFrames, write_report
from pcdet.inference.detection import as_boxes, detect
from pcdet.io.atomic import write_bytes, write_json
from pcdet.io.event_files import read_curves
from pcdet.models import Detections, Detector
from pcdet.models.postprocess.recall import count_recalled
from pcdet.ops.backend import on_the_host
from pcdet.runtime.devices import device_of
from pcdet.runtime.incidents import Incident
from pcdet.runtime.ranks import Ranks
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array
from pcdet.visualization.birds_eye import draw_views
from pcdet.visualization.view import View

SplitDetections = list[Detections | None]  # for each frame; None if it was empty or failed

# One rank's detections, by the frame's position. They are arrays, because gathering would pickle each tensor's
# storage on its own.
_Shard = dict[int, dict[str, Array]]

_PREVIEW_FRAMES = 3
_PREVIEW_MIN_SCORE = 0.3


class Feed:
    """How an evaluation gets its batches. Training has a subclass, which watches over the loading."""

    def without(self) -> frozenset[str]:
        """The frames to leave out."""
        return frozenset()

    def open(
        self, model: Detector, samples: FrameDataset, requests: Iterable[Request], workers: int
    ) -> Generator[LoadedBatch, None, None]:
        """Start loading the requested batches, in order, with what the model reads."""
        return load_batches(samples.for_model(model), requests, workers, device=device_of(model))

    def next(self, batches: Iterator[LoadedBatch], frames: list[str]) -> LoadedBatch | None:
        """The batch of these frames, or None to give up."""
        return next(batches)


class Evaluator:
    """Evaluates a model on a split, for `pcdet test` and for validation during training.

    Every rank calls `detect_all`. The main rank then calls `score`, and then `draw` and `report` if it wants those.

    Args:
        model: The detector, on its device. Each evaluation uses the weights that it has at that time.
        samples: The split's frames.
        batch_size: For each rank.
        workers: How many processes load frames.
        amp_dtype: The type for mixed precision, or None for float32.
        metric: The config's EVALUATION block.
        timed: Whether to report the model's time for a frame.

    Attributes:
        source: The split's source.
        scorer: That of the data set's benchmark.

    Raises:
        ConfigError: If the benchmark is unknown, or does not suit the data or the config.
    """

    def __init__(
        self,
        model: Detector,
        samples: FrameDataset,
        batch_size: int,
        workers: int = 0,
        amp_dtype: torch.dtype | None = None,
        metric: Mapping[str, Any] | None = None,
        timed: bool = False,
    ) -> None:
        self.model = model
        self.samples = samples
        self.source = samples.source
        stated = model.settings.post_processing.model_dump(include={"eval_metric"}, exclude_unset=True)
        self.scorer = build_scorer(self.source, stated.get("eval_metric"), metric or {})
        self._batch_size = batch_size
        self._workers = workers
        self._amp_dtype = amp_dtype
        self._timed = timed
        self._seconds_per_frame: list[float] = []  # of each batch
        self._table = ""  # of the last `score`

    def detect_all(
        self, ranks: Ranks, report: Callable[[Incident], None], feed: Feed | None = None
    ) -> SplitDetections | None:
        """Run the model on every frame. Each rank takes its share, and all get the whole.

        Args:
            ranks: The processes that share the work.
            report: Is given each incident, such as an unreadable scan or a batch that had to be split.
            feed: Gives the batches.

        Returns:
            Each frame's detections, on the CPU. None if `feed` gave up on any rank.
        """
        positions = range(ranks.rank, len(self.samples), ranks.world_size)
        shards = ranks.gather(self._detect_shard(positions, report, feed or Feed()))

        detections: SplitDetections = [None] * len(self.samples)
        for shard in shards:
            if shard is None:
                return None
            for position, arrays in shard.items():
                tensors = {key: torch.from_numpy(values) for key, values in arrays.items()}
                detections[position] = cast(Detections, tensors)
        return detections

    def _detect_shard(self, positions: range, report: Callable[[Incident], None], feed: Feed) -> _Shard | None:
        """This rank's frames. None if `feed` gives up."""
        left_out = feed.without()
        starts = range(0, len(positions), self._batch_size)
        requests = [Request(0, positions[start : start + self._batch_size], left_out) for start in starts]
        self.model.eval()
        self._seconds_per_frame.clear()

        shard: _Shard = {}
        batches = feed.open(self.model, self.samples, requests, self._workers)
        with closing(batches), ProgressBar("Evaluating", len(requests)) as progress:
            for request in requests:
                loaded = feed.next(batches, self.samples.frames(request))
                if loaded is None:
                    return None
                for incident in loaded.incidents:
                    report(incident)
                for position, frame in zip(loaded.positions, self._detect_batch(loaded, report), strict=True):
                    if frame is not None:
                        shard[position] = {key: np.asarray(values) for key, values in frame.items()}
                progress.advance()
        return shard

    def _detect_batch(self, loaded: LoadedBatch, report: Callable[[Incident], None]) -> SplitDetections:
        if not loaded.batch:  # none of its frames could be used
            return []
        started = time.perf_counter()
        detections = detect(self.model, loaded.batch, report, self._amp_dtype)
        self._seconds_per_frame.append((time.perf_counter() - started) / len(detections))
        return detections

    def score(self, detections: SplitDetections, folder: Path) -> dict[str, float]:
        """Save the detections, then score them, log the table and write `metrics.json`.

        They are saved first, so that they outlast a metric that fails.

        Args:
            detections: What `detect_all` gave.
            folder: For this evaluation's files.

        Returns:
            What `metrics.json` holds: counts of frames, and if there are labels the benchmark's metrics and recalls.
        """
        frames = [as_boxes(frame, self.source.class_names) for frame in detections]
        write_bytes(folder / "result.pkl", pickle.dumps(self.scorer.records(frames), protocol=4))
        self.scorer.submit(frames, folder / "final_result" / "data")

        missed = [name for name, frame in zip(self.source.frame_ids, detections, strict=True) if frame is None]
        if missed:
            log.warning(f"{len(missed)} frames were empty or failed, and count as no detections: {first_few(missed)}")

        metrics: dict[str, float] = {}
        if self.source.labelled:
            metrics |= self._benchmark_metrics(frames, folder)
            metrics |= self._recalls(frames)
        else:
            log.info(f"The split {self.source.split} has no labels, so there is no AP.")
        metrics["frames/total"] = len(detections)
        metrics["frames/empty_or_failed"] = len(missed)
        if self._uses_labels_as_detections:
            metrics["frames/with_oracle_masks"] = len(detections)
        if self._timed and self._seconds_per_frame:
            metrics["infer_time_ms"] = 1000 * statistics.median(self._seconds_per_frame)
            log.info(f"The model took {metrics['infer_time_ms']:.1f} ms for a frame, as a median over the batches")

        write_json(folder / "metrics.json", metrics)
        log.info(f"Results are in {folder}")
        return metrics

    def _benchmark_metrics(self, frames: Sequence[Boxes[Array]], folder: Path) -> dict[str, float]:
        """Run the scorer, and log its table."""
        scores = self.scorer.score(frames, folder)
        log.info(f"{len(frames)} {self._describe_frames()}:\n{scores.table}")
        self._table = scores.table
        return scores.plain_metrics()

    def _recalls(self, frames: Sequence[Boxes[Array]]) -> dict[str, float]:
        """The share of the labels that a detection of any class overlaps, at each IoU of RECALL_THRESH_LIST."""
        gt_boxes = [torch.from_numpy(self._class_labels(index).boxes) for index in range(len(frames))]
        pred_boxes = [torch.from_numpy(frame.boxes) for frame in frames]
        counts = count_recalled(pred_boxes, gt_boxes, self.model.settings.post_processing)
        num_labels = max(1, counts["gt"])
        return {f"recall/{name}": count / num_labels for name, count in counts.items() if name != "gt"}

    def draw(self, detections: SplitDetections, path: Path) -> None:
        """Write a PNG of a few frames, spread over the split, with their labels and their confident detections."""
        usable = [index for index, frame in enumerate(detections) if frame is not None]
        if not usable:
            return
        stride = max(1, len(usable) // _PREVIEW_FRAMES)
        views = []
        for index in usable[::stride][:_PREVIEW_FRAMES]:
            scene = self.source.load(index)
            boxes = as_boxes(detections[index], self.source.class_names)
            confident = boxes[boxes.scores >= _PREVIEW_MIN_SCORE]
            views.append(
                View(f"frame {scene.frame_id}", scene.points, self._class_labels(index), confident, scene.cameras)
            )

        frames = self._describe_frames()
        title = f"{frames[0].upper()}{frames[1:]}, with detections that score {_PREVIEW_MIN_SCORE} or more"
        draw_views(views, self.source.settings.point_cloud_range, title, path)
        log.info(f"A bird's-eye picture is in {path}")

    def report(self, detections: SplitDetections, path: Path, curves: Mapping[str, Array]) -> None:
        """After `score`, write the page on what went wrong, if the split has labels.

        Args:
            detections: What `detect_all` gave.
            path: The HTML file.
            curves: Of the training run, by their titles: rows `[N, 2]` of a step and a value.
        """
        source = self.source
        if not source.labelled:
            return
        labels = []
        for index in range(len(source)):
            boxes, names = source.load_labels(index)
            labels.append(Boxes(boxes, names=names)[within(boxes, source.settings.point_cloud_range, axes=2)])

        def points(index: int) -> Array | None:
            if detections[index] is None:  # its scan may be what failed
                return None
            with on_the_host():
                return source.load(index).points

        found = [as_boxes(frame, source.class_names) for frame in detections]
        frames = EvaluatedFrames(source.frame_ids, labels, found, source.class_names, points)
        write_report(path, f"{len(found)} {self._describe_frames()}", self._table, frames, curves)
        log.info(f"What went wrong is in {path}")

    def training_curves(self, folder: Path) -> dict[str, Array]:
        """The loss and the validations' headline metric from a run's TensorBoard folder, which need not exist."""
        titles = {"train/loss": "loss", f"val/{self.scorer.headline_name}": self.scorer.headline_name}
        return {titles[tag]: curve for tag, curve in read_curves(folder, list(titles)).items()}

    def _class_labels(self, index: int) -> Boxes[Array]:
        """A frame's labels that are of the model's classes."""
        boxes, names = self.source.load_labels(index)
        return Boxes(boxes, names=names)[np.isin(names, self.source.class_names)]

    @property
    def _uses_labels_as_detections(self) -> bool:
        loader = self.samples.pipeline.camera_loader
        return loader is not None and loader.detections is not None and loader.detections.has_labels

    def _describe_frames(self) -> str:
        """A figure from simulated data must never pass for one from real data, nor an oracle's for a detector's."""
        if self._uses_labels_as_detections:
            return f"simulated frames of {self.source.split}, with an oracle's 2D masks"
        if self.source.simulated:
            return f"simulated frames of {self.source.split}"
        return f"frames of {self.source.split}"
