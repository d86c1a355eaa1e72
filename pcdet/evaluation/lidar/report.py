"""The results of the metric in the LiDAR frame, as figures and as a table."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pcdet.evaluation.lidar.settings import KINDS
from pcdet.structures.geometry import Array

Band = tuple[float, float]  # metres from the origin: from the first, and below the second
WHOLE_RANGE: Band = (0.0, math.inf)


class Curve(NamedTuple):
    """One class's precision and recall after each distinct score, from the highest down.

    Attributes:
        name: The class.
        kind: The kind of matching: `bev`, `3d` or `distance`.
        threshold: The IoU, or the distance in metres, that decides a match.
        band: The distances from the origin that are covered.
        labels: How many labels are in the band.
        scores: `[S]`, falling.
        precision: `[S]`, from 0 to 1.
        recall: `[S]`, from 0 to 1.
    """

    name: str
    kind: str
    threshold: float
    band: Band
    labels: int
    scores: Array
    precision: Array
    recall: Array

    @property
    def average_precision(self) -> float:
        """From 0 to 100: the whole area under the best precision at each recall or beyond."""
        best_precision = np.maximum.accumulate(self.precision[::-1])[::-1]
        recall_gains = np.diff(self.recall, prepend=0)
        return float((100 * best_precision) @ recall_gains)

    @property
    def best_step(self) -> int | None:
        """Where F1 is highest, or None if there is no true positive."""
        half_f1 = self.precision * self.recall / (self.precision + self.recall).clip(min=1e-12)
        if not half_f1.any():
            return None
        return int(half_f1.argmax())


@dataclass(frozen=True)
class LidarReport:
    """What `evaluate_lidar` returns. `str(report)` is the table.

    Attributes:
        curves: One for each class, band and kind of matching; none for a class or a band without labels.
        class_names: The classes that were asked for.
        headline: The kind of matching that gives `mAP`.
    """

    curves: list[Curve]
    class_names: Sequence[str]
    headline: str

    def whole(self, kind: str) -> list[Curve]:
        """Pick the curves that cover every distance.

        Args:
            kind: The kind of matching: `bev`, `3d` or `distance`.

        Returns:
            One curve for each class that has labels.
        """
        return [curve for curve in self.curves if curve.kind == kind and curve.band == WHOLE_RANGE]

    def score_thresholds(self) -> dict[str, float]:
        """Suggest where to cut each class's detections.

        Returns:
            For each class with a true positive, the lowest score to keep for the best F1.
        """
        thresholds = {}
        for curve in self.whole(self.headline):
            step = curve.best_step
            if step is not None:
                thresholds[curve.name] = float(curve.scores[step])
        return thresholds

    def metrics(self) -> dict[str, float]:
        """Give every figure under a flat key.

        Returns:
            APs from 0 to 100, counts and scores, under keys like `mAP`, `mAP_3d`, `car/AP_bev`, `car/AP_bev/20-40m`,
            `car/labels` and `car/score_threshold`.
        """
        metrics = {"mAP": self._mean_ap(self.headline)}
        for kind in KINDS:
            metrics[f"mAP_{kind}"] = self._mean_ap(kind)
        for curve in self.curves:
            suffix = ""
            if curve.band != WHOLE_RANGE:
                suffix = f"/{_band_name(curve.band)}"
            metrics[f"{curve.name}/AP_{curve.kind}{suffix}"] = curve.average_precision
            metrics[f"{curve.name}/labels{suffix}"] = curve.labels
        for name, score in self.score_thresholds().items():
            metrics[f"{name}/score_threshold"] = score
        return metrics

    def _mean_ap(self, kind: str) -> float:
        """Over the classes that have labels."""
        aps = [curve.average_precision for curve in self.whole(kind)]
        if not aps:
            return 0.0
        return float(np.mean(aps))

    def __str__(self) -> str:
        title_width = max(len(name) for name in self.class_names) + 14
        lines = [
            f"{'':{title_width}}{'labels':>7}{'AP BEV (IoU)':>16}{'AP 3D (IoU)':>16}{'AP centre (m)':>16}   best F1"
        ]
        for _, curves in itertools.groupby(self.curves, lambda curve: (curve.name, curve.band)):
            lines.append(self._format_row(list(curves), title_width))

        scored = {curve.name for curve in self.curves}
        unlabelled = [name for name in self.class_names if name not in scored]
        if unlabelled:
            lines.append(f"Left out, with no labels: {', '.join(unlabelled)}")
        lines.append(f"mAP {self._mean_ap(self.headline):.2f} ({self.headline})")
        return "\n".join(lines)

    def _format_row(self, curves: Sequence[Curve], title_width: int) -> str:
        """The line of one class in one band, from its curves of each kind."""
        by_kind = {curve.kind: curve for curve in curves}
        cells = ""
        for curve in by_kind.values():
            cell = f"{curve.average_precision:.2f} ({curve.threshold:g})"
            cells += f"{cell:>16}"

        headline = by_kind[self.headline]
        if headline.band == WHOLE_RANGE:
            title = headline.name
            cells += _describe_best_f1(headline)
        else:
            title = f"  {_band_name(headline.band)}"
        return f"{title:{title_width}}{headline.labels:7}{cells}"


def _describe_best_f1(curve: Curve) -> str:
    step = curve.best_step
    if step is None:
        return ""
    return (
        f"   from score {curve.scores[step]:.2f}: "
        f"precision {curve.precision[step]:.2f}, recall {curve.recall[step]:.2f}"
    )


def _band_name(band: Band) -> str:
    """Such as `20-40m`, or `40m+`."""
    nearest, furthest = band
    if furthest == math.inf:
        return f"{nearest:g}m+"
    return f"{nearest:g}-{furthest:g}m"
