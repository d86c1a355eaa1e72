"""Finds finite values that are far beyond the rest, such as a driver's 4294967295 for "no reading"."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pcdet.datasets.pipeline import Pipeline
from pcdet.datasets.scene import within
from pcdet.structures.geometry import Array

# How far beyond the usual scan's 99th percentile a value may lie. Retroreflectors give a few points a long tail.
_POINT_FACTOR = 1000
_SCAN_FACTOR = 100  # for a scan's own 99th percentile
_LEAST_USUAL = 1.0  # smaller values vanish beside the coordinates


class Magnitude(NamedTuple):
    """Of one feature's absolute values in one scan."""

    percentile_99: float
    largest: float


Magnitudes = dict[str, Magnitude]  # by feature


class Extreme(NamedTuple):
    feature: str
    largest: float
    usual: float
    frames: list[str]  # the worst first


def measure_magnitudes(points: Array, pipeline: Pipeline) -> Magnitudes:
    """For the finite `points: [N, C]` of a scan, in those features that reach the model and that no range bounds."""
    features = pipeline.settings.point_feature_encoding
    bounded_axes = 3 if pipeline.layout.voxel_caps else 2  # dynamic pillars take points of any height
    points = points[within(points, pipeline.settings.point_cloud_range, bounded_axes)]
    if len(points) == 0:
        return {}
    magnitudes = {}
    for name in features.used_feature_list[bounded_axes:]:
        values = np.abs(points[:, features.src_feature_list.index(name)])
        magnitudes[name] = Magnitude(float(np.quantile(values, 0.99, method="lower")), float(values.max()))
    return magnitudes


def find_extremes(frames: Sequence[str], magnitudes: Sequence[Magnitudes]) -> Iterator[Extreme]:
    """One result for each feature in which some of the frames stand out."""
    for feature in dict.fromkeys(name for scan in magnitudes for name in scan):
        scans = {frame: scan[feature] for frame, scan in zip(frames, magnitudes, strict=True) if feature in scan}
        usual = float(np.quantile([scan.percentile_99 for scan in scans.values()], 0.5, method="lower"))
        usual = max(usual, _LEAST_USUAL)
        suspects = [
            frame
            for frame, scan in scans.items()
            if scan.largest > _POINT_FACTOR * usual or scan.percentile_99 > _SCAN_FACTOR * usual
        ]
        if suspects:
            suspects.sort(key=lambda frame: -scans[frame].largest)
            yield Extreme(feature, scans[suspects[0]].largest, usual, suspects)
