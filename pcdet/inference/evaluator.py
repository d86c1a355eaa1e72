"""Runs a detector over the test frames, then saves and scores its detections."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pcdet.console import Progress, log
from pcdet.datasets.kitti import KittiSource
from pcdet.datasets.loader import load_batches
from pcdet.datasets.samples import Request, Samples
from pcdet.datasets.scene import finite_points
from pcdet.errors import ConfigError, first_few
from pcdet.evaluation.kitti import check_classes
from pcdet.inference.detection import detect
from pcdet.inference.kitti_results import save_results, score_results
from pcdet.inspection.birds_eye import View, draw_views
from pcdet.io.atomic import write_json
from pcdet.models import Detections, Detector
from pcdet.models.post_processing import count_recalled
from pcdet.runtime.incidents import Incident
from pcdet.runtime.ranks import Ranks

_PREVIEWED_FRAMES, _PREVIEWED_SCORE = 3, 0.3
_NOTHING: Detections = {
    "pred_boxes": torch.zeros(0, 7),
    "pred_scores": torch.zeros(0),
    "pred_labels": torch.zeros(0, dtype=torch.int64),
}
Found = list[Detections | None]  # for each frame; None if it was empty or failed


@dataclass(frozen=True)
class Evaluator:
    model: Detector
    samples: Samples
    batch_size: int  # for each rank
    workers: int = 0
    amp_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.samples.source, KittiSource):
            raise ConfigError("the KITTI metric needs KITTI's camera fields", fix="use DATASET: KittiDataset")
        if self.source.labelled:
            check_classes(self.model.layout.class_names)

    @property
    def source(self) -> KittiSource:
        return self.samples.source  # type: ignore[return-value]

    def detect_all(
        self,
        ranks: Ranks,
        report: Callable[[Incident], None],
        proceed: Callable[[list[str]], bool] = lambda frames: True,
        without: frozenset[str] = frozenset(),
    ) -> Found | None:
        """Each rank takes its share, and all get the whole. None if `proceed`, asked before each batch, says no."""
        own = range(ranks.rank, len(self.samples), ranks.size)
        requests = [Request(0, own[i : i + self.batch_size], without) for i in range(0, len(own), self.batch_size)]
        # As arrays, because gathering would pickle each tensor's storage on its own.
        arrays: dict[int, dict[str, np.ndarray]] | None = {}
        self.model.eval()
        batches = load_batches(self.samples, requests, self.workers)
        with closing(batches), Progress("Evaluating", len(requests)) as progress:
            for request in requests:
                if arrays is None or not proceed(self.samples.frames(request)):
                    arrays = None
                    break
                loaded = next(batches)
                for incident in loaded.incidents:
                    report(incident)
                detections = detect(self.model, loaded.batch, report, self.amp_dtype) if loaded.batch else []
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
        """Save the detections first, then log the AP table and write `metrics.json`."""
        source, classes = self.source, self.model.layout.class_names
        detections = [own or _NOTHING for own in found]
        results = save_results(source, detections, classes, folder)
        missed = [frame for frame, own in zip(source.frame_ids, found, strict=True) if own is None]
        metrics: dict[str, float] = {"frames/total": len(found), "frames/empty_or_failed": len(missed)}
        if missed:
            log.warning(f"{len(missed)} frames were empty or failed, and count as no detections: {first_few(missed)}")
        if source.labelled:
            table = score_results(source, results, classes)
            metrics = table.metrics() | self._recall(detections) | metrics
            log.info(f"{len(found)} {'simulated ' * source.simulated}frames of {source.split}:\n{table}")
        else:
            log.info(f"The split {source.split} has no labels, so there is no AP.")
        write_json(folder / "metrics.json", metrics)
        log.info(f"Results are in {folder}")
        return metrics

    def headline(self, metrics: dict[str, float]) -> float:
        """The figure by which checkpoints are ranked: moderate 3D AP at 40 recalls, averaged over the classes."""
        return statistics.mean(metrics[f"{name}_3d/moderate_R40"] for name in self.model.layout.class_names)

    def draw(self, found: Found, path: Path) -> None:
        """A few frames, spread over the split."""
        usable = [(index, own) for index, own in enumerate(found) if own is not None]
        views = []
        for index, own in usable[:: max(1, len(usable) // _PREVIEWED_FRAMES)][:_PREVIEWED_FRAMES]:
            scene = self.source.scene(index, finite_points(self.source.points(index)))
            shown = own["pred_scores"] >= _PREVIEWED_SCORE
            boxes, scores = own["pred_boxes"][shown].numpy(), own["pred_scores"][shown].numpy()
            views.append(View(f"frame {scene.frame_id}", scene.points, self._labels(index).numpy(), boxes, scores))
        if views:
            kind = "Simulated frames" if self.source.simulated else "Frames"
            title = f"{kind} of {self.source.split}, with detections that score {_PREVIEWED_SCORE} or more"
            draw_views(views, self.model.layout.grid.point_range, title, path)
            log.info(f"A bird's-eye picture is in {path}")

    def _labels(self, index: int) -> torch.Tensor:
        boxes, names = self.source.labels(index)
        return torch.from_numpy(boxes[np.isin(names, self.model.layout.class_names)])

    def _recall(self, detections: Sequence[Detections]) -> dict[str, float]:
        labels = [self._labels(index) for index in range(len(detections))]
        counts = count_recalled(detections, labels, self.model.settings.post_processing)
        total = max(1, counts.pop("gt"))
        return {f"recall/{name}": count / total for name, count in counts.items()}
