"""A metric in the LiDAR frame, for any classes: AP by 3D overlap, bird's-eye overlap and distance between centres."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator

from pcdet.config.settings import Settings
from pcdet.errors import ConfigError
from pcdet.evaluation.matching import match_greedily, same_frame_pairs
from pcdet.ops import boxes_iou_3d, boxes_iou_bev
from pcdet.structures.boxes import FrameBoxes
from pcdet.structures.geometry import Array

Iou = Annotated[float, Field(gt=0, le=1)]
_KEYS = {"bev": "iou_bev", "3d": "iou_3d", "distance": "distance"}
_EVERYWHERE = (0.0, math.inf)


class LidarMetric(Settings):
    """The EVALUATION block. A threshold is one number, or one for each class that differs from the default."""

    model_config = Settings.model_config | {"populate_by_name": True}

    iou_bev: Iou | dict[str, Iou] = 0.5
    iou_3d: Iou | dict[str, Iou] = 0.5
    distance: PositiveFloat | dict[str, PositiveFloat] = 1.0  # metres in x and y
    headline: Literal["bev", "3d", "distance"] = "bev"  # which of the three is `mAP`
    range_bands: tuple[NonNegativeFloat, ...] = ()  # metres from the origin, where one band ends and the next begins

    @field_validator("range_bands")
    @classmethod
    def _rising(cls, borders: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(borders) - {0}))

    def threshold(self, kind: str, name: str) -> float:
        given = getattr(self, _KEYS[kind])
        return given.get(name, type(self).model_fields[_KEYS[kind]].default) if isinstance(given, dict) else given

    def check_classes(self, class_names: Sequence[str]) -> None:
        for key in _KEYS.values():
            if isinstance(given := getattr(self, key), dict) and (unknown := given.keys() - set(class_names)):
                raise ConfigError(f"EVALUATION.{key.upper()} names {min(unknown)}", fix="use only CLASS_NAMES")


class Curve(NamedTuple):
    """After each distinct score, from the highest down."""

    name: str
    kind: str  # bev, 3d or distance
    threshold: float
    band: tuple[float, float]
    labels: int
    scores: Array
    precision: Array
    recall: Array

    @property
    def average_precision(self) -> float:
        """From 0 to 100: the whole area under the best precision at each recall or beyond."""
        return float(100 * np.maximum.accumulate(self.precision[::-1])[::-1] @ np.diff(self.recall, prepend=0))

    @property
    def best_step(self) -> int | None:
        """Where F1 is highest."""
        f1 = self.precision * self.recall / (self.precision + self.recall).clip(min=1e-12)
        return int(f1.argmax()) if f1.any() else None


@dataclass(frozen=True)
class LidarReport:
    curves: list[Curve]  # none for a class or a band without labels
    class_names: Sequence[str]
    headline: str

    def whole(self, kind: str) -> list[Curve]:
        return [curve for curve in self.curves if curve.kind == kind and curve.band == _EVERYWHERE]

    def score_thresholds(self) -> dict[str, float]:
        """For each class, the lowest score to keep for the best F1."""
        steps = [(curve, curve.best_step) for curve in self.whole(self.headline)]
        return {curve.name: float(curve.scores[step]) for curve, step in steps if step is not None}

    def metrics(self) -> dict[str, float]:
        """Flat: `mAP`, `mAP_3d`, `car/AP_bev`, `car/AP_bev/20-40m`, `car/labels`, `car/score_threshold`."""
        means = {kind: float(np.mean([own.average_precision for own in self.whole(kind)] or 0)) for kind in _KEYS}
        figures = {"mAP": means[self.headline]} | {f"mAP_{kind}": mean for kind, mean in means.items()}
        for curve in self.curves:
            band = "" if curve.band == _EVERYWHERE else f"/{_band_name(curve.band)}"
            figures[f"{curve.name}/AP_{curve.kind}{band}"] = curve.average_precision
            figures[f"{curve.name}/labels{band}"] = curve.labels
        return figures | {f"{name}/score_threshold": score for name, score in self.score_thresholds().items()}

    def __str__(self) -> str:
        width = max(map(len, self.class_names)) + 14
        lines = [f"{'':{width}}{'labels':>7}{'AP BEV (IoU)':>16}{'AP 3D (IoU)':>16}{'AP centre (m)':>16}   best F1"]
        for (name, band), group in itertools.groupby(self.curves, lambda curve: (curve.name, curve.band)):
            curves = {curve.kind: curve for curve in group}
            figures = "".join(f"{f'{own.average_precision:.2f} ({own.threshold:g})':>16}" for own in curves.values())
            main, title = curves[self.headline], name if band == _EVERYWHERE else f"  {_band_name(band)}"
            if band == _EVERYWHERE and (step := main.best_step) is not None:
                figures += f"   from score {main.scores[step]:.2f}: precision {main.precision[step]:.2f}"
                figures += f", recall {main.recall[step]:.2f}"
            lines.append(f"{title:{width}}{main.labels:7}{figures}")
        if absent := [name for name in self.class_names if all(curve.name != name for curve in self.curves)]:
            lines.append(f"Left out, with no labels: {', '.join(absent)}")
        return "\n".join([*lines, f"mAP {self.metrics()['mAP']:.2f} ({self.headline})"])


def evaluate_lidar(
    labels: Sequence[FrameBoxes],
    detections: Sequence[FrameBoxes],
    class_names: Sequence[str],
    settings: LidarMetric | None = None,
) -> LidarReport:
    """`labels` and `detections` have one entry for each frame."""
    settings = settings or LidarMetric()
    settings.check_classes(class_names)
    if len(labels) != len(detections):
        raise ValueError(f"{len(labels)} frames of labels do not go with {len(detections)} of detections")
    curves = [curve for name in class_names for curve in _curves(labels, detections, name, settings)]
    return LidarReport(curves, tuple(class_names), settings.headline)


def _of_class(frames: Sequence[FrameBoxes], name: str) -> tuple[Array, Array, Array]:
    """Frame numbers, boxes and scores, by falling score."""
    rows = [np.zeros((0, 9))]
    for number, (boxes, names, scores) in enumerate(frames):
        if (own := np.asarray(names, str) == name).any():
            ranks = np.zeros(len(own)) if scores is None else scores
            rows.append(np.column_stack([np.full(len(own), number), np.asarray(boxes)[:, :7], ranks])[own])
    table = np.concatenate(rows)
    table = table[np.argsort(-table[:, 8], kind="stable")]
    return table[:, 0], table[:, 1:8], table[:, 8]


def _curves(
    labels: Sequence[FrameBoxes], detections: Sequence[FrameBoxes], name: str, settings: LidarMetric
) -> Iterator[Curve]:
    (label_frames, truth, _), (frames, found, scores) = _of_class(labels, name), _of_class(detections, name)
    detection, label = same_frame_pairs(frames, label_frames)
    pairs = torch.from_numpy(found[detection]), torch.from_numpy(truth[label])
    closeness = {
        "bev": boxes_iou_bev(*pairs, aligned=True).numpy(),
        "3d": boxes_iou_3d(*pairs, aligned=True).numpy(),
        "distance": -np.linalg.norm(found[detection, :2] - truth[label, :2], axis=1),
    }
    matches = {}
    for kind, values in closeness.items():
        near = values >= settings.threshold(kind, name) * (-1 if kind == "distance" else 1) - 1e-9
        matches[kind] = match_greedily(detection[near], label[near], values[near], len(found))

    label_range, own_range = (np.linalg.norm(boxes[:, :2], axis=1) for boxes in (truth, found))
    bands = itertools.pairwise((0, *settings.range_bands, math.inf)) if settings.range_bands else ()
    for low, high in (_EVERYWHERE, *bands):
        if not (count := int(np.sum((label_range >= low) & (label_range < high)))):
            continue
        for kind, matched in matches.items():
            where = np.where(matched >= 0, label_range[matched], own_range)  # a hit is in its label's band
            hits, ranked = (values[(where >= low) & (where < high)] for values in (matched >= 0, scores))
            ends = np.flatnonzero(np.diff(ranked, append=-np.inf))  # equal scores are kept or dropped together
            curve = ranked[ends], hits.cumsum()[ends] / (ends + 1), hits.cumsum()[ends] / count
            yield Curve(name, kind, settings.threshold(kind, name), (low, high), count, *curve)


def _band_name(band: tuple[float, float]) -> str:
    return f"{band[0]:g}-{band[1]:g}m" if band[1] < math.inf else f"{band[0]:g}m+"
