"""Finds finite values that are far beyond the rest, such as a driver's 4294967295 for "no reading"."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pcdet.datasets.pipeline import Pipeline
from pcdet.datasets.scene import within
from pcdet.structures.geometry import Array

# How far beyond the usual scan's 99th percentile a value may lie. Retroreflectors give a few points a long tail.
_POINT_FACTOR = 1000
_SCAN_FACTOR = 100  # for a scan's own 99th percentile
_MIN_USUAL = 1.0  # smaller values vanish beside the coordinates


class Magnitude(NamedTuple):
    """Of one feature's absolute values in one scan."""

    percentile_99: float
    largest: float


Magnitudes = dict[str, Magnitude]  # by feature


class Extreme(NamedTuple):
    """A feature in which some frames stand out.

    Attributes:
        feature: Its name.
        largest: Its largest absolute value.
        usual: What 99% of a usual scan's values stay within.
        frames: Those that stand out, the worst first.
    """

    feature: str
    largest: float
    usual: float
    frames: list[str]


def measure_magnitudes(points: Array, pipeline: Pipeline) -> Magnitudes:
    """For the finite `points: [N, C]` of a scan, in those features that reach the model and that no range bounds."""
    bounded_axes = 3
    if pipeline.layout.voxel_caps is None:  # a model that takes points, as dynamic pillars do, gets them at any height
        bounded_axes = 2
    points = points[within(points, pipeline.settings.point_cloud_range, bounded_axes)]
    if len(points) == 0:
        return {}

    features = pipeline.settings.point_feature_encoding
    magnitudes = {}
    for name in features.used_feature_list[bounded_axes:]:
        values = np.abs(points[:, features.src_feature_list.index(name)])
        percentile_99 = float(np.quantile(values, 0.99, method="lower"))
        magnitudes[name] = Magnitude(percentile_99, float(values.max()))
    return magnitudes


def find_extremes(frames: Sequence[str], magnitudes: Sequence[Magnitudes]) -> Iterator[Extreme]:
    """One result for each feature in which some of the frames stand out. `magnitudes` has an entry for each frame."""
    by_feature: dict[str, list[tuple[str, Magnitude]]] = defaultdict(list)
    for frame, frame_magnitudes in zip(frames, magnitudes, strict=True):
        for feature, magnitude in frame_magnitudes.items():
            by_feature[feature].append((frame, magnitude))

    for feature, scans in by_feature.items():
        percentiles = [magnitude.percentile_99 for _, magnitude in scans]
        usual = max(float(np.quantile(percentiles, 0.5, method="lower")), _MIN_USUAL)
        largest = {frame: magnitude.largest for frame, magnitude in scans if _stands_out(magnitude, usual)}
        if largest:
            worst_first = sorted(largest, key=lambda frame: -largest[frame])
            yield Extreme(feature, largest[worst_first[0]], usual, worst_first)


def _stands_out(magnitude: Magnitude, usual: float) -> bool:
    return magnitude.largest > _POINT_FACTOR * usual or magnitude.percentile_99 > _SCAN_FACTOR * usual
