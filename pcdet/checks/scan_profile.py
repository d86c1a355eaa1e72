"""Whether a scan looks like those that a model was trained on.

A checkpoint stores a profile of its training data, so that a predictor can warn of a scan from another sensor, or in
other units, where the model would only find less.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pcdet.checks.ground import ground_normal, levelling_angles, tilt_degrees
from pcdet.checks.subsampling import spread_over, thin
from pcdet.datasets import DataSettings, Source
from pcdet.datasets.kitti.source import KittiSettings
from pcdet.datasets.scene import finite_points, within
from pcdet.errors import DataError
from pcdet.structures.geometry import Array

Profile = Mapping[str, Sequence[float]]  # for each of a few statistics, the least and the most among some frames
Statistics = Mapping[str, float]  # of one scan, under the same keys

_PROFILED_FRAMES = 12
_MAX_POINTS = 20_000  # that a scan's statistics are taken from
_GROUND_CELLS = 24  # along each axis

# How far a scan may be outside the profile.
_IN_RANGE_FACTOR = 4
_GROUND_MARGIN = 0.12  # of the range's height
_TILT_MARGIN = 5  # degrees
_INTENSITY_FACTOR = 2.5
_POINTS_FACTOR = 6


class Difference(NamedTuple):
    """One way in which a scan is unlike the training data, and what to do about it."""

    problem: str
    fix: str


def profile_of(source: Source) -> dict[str, list[float]]:
    """The profile of a few frames. Their scans are not cut to a field of view, since a predictor's are not."""
    values: dict[str, list[float]] = {}
    for index in spread_over(len(source), _PROFILED_FRAMES):
        try:
            points = finite_points(source.points(index))
        except DataError:
            continue
        for name, value in _statistics(points, source.settings).items():
            values.setdefault(name, []).append(round(value, 3))
    profile = {name: [min(frame_values), max(frame_values)] for name, frame_values in values.items()}
    if "tilt" in values:  # in the odd frame, a bank or a ramp passes for the ground
        profile["tilt"] = np.quantile(values["tilt"], [0.25, 0.75], method="nearest").tolist()
    return profile


def _statistics(points: Array, settings: DataSettings) -> Statistics:
    """The number of points, their share in the range, the ground's height and tilt, and a high intensity."""
    if len(points) == 0:
        return {}
    sample = thin(points, _MAX_POINTS)
    statistics = {
        "points": float(len(points)),
        "in_range": float(within(sample, settings.point_cloud_range).mean()),
        "ground": _ground_height(sample),
    }
    normal = ground_normal(sample[:, :3])
    if normal is not None:
        statistics["tilt"] = tilt_degrees(normal)
        statistics["roll"], statistics["pitch"], _ = levelling_angles(normal)
    features = settings.point_feature_encoding
    if "intensity" in features.used_feature_list:
        intensities = sample[:, features.src_feature_list.index("intensity")]
        statistics["intensity"] = float(np.quantile(intensities, 0.9))
    return statistics


def _ground_height(points: Array) -> float:
    """The lowest point in each cell of a coarse grid, at the median over the points. They are finite, and not none."""
    low, high = np.quantile(points[:, :2], [0.02, 0.98], axis=0)
    positions = (points[:, :2] - low) / (high - low).clip(min=1e-6) * _GROUND_CELLS
    x, y = positions.clip(0, _GROUND_CELLS - 1).astype(int).T
    cells = x * _GROUND_CELLS + y

    lowest = np.full(_GROUND_CELLS**2, np.inf)
    np.minimum.at(lowest, cells, points[:, 2])
    return float(np.median(lowest[cells]))


def differences(points: Array, profile: Profile, settings: DataSettings) -> Iterator[Difference]:
    """Compare a scan with the training data.

    Args:
        points: Finite `[N, C]`, in the model's frame.
        profile: That of the training data. If it is empty, as for OpenPCDet's checkpoints, only the range
            counts, and for KITTI the intensity.
        settings: The model's DATA_CONFIG.
    """
    scan = _statistics(points, settings)
    point_range = settings.point_cloud_range

    share_in_range = scan.get("in_range", 0)
    least_in_training = profile.get("in_range", [0])[0]
    if share_in_range <= least_in_training / _IN_RANGE_FACTOR:
        problem = f"{share_in_range:.0%} of its {len(points):,} points are in the model's range {list(point_range)}"
        yield Difference(problem, "check --unit, --origin and --columns")

    range_height = point_range[5] - point_range[2]
    if _is_outside(scan, profile, "ground", margin=_GROUND_MARGIN * range_height):
        problem = f"its ground is at z = {scan['ground']:.2f}, {_in_training(profile, 'ground')}"
        shift = scan["ground"] - float(np.mean(profile["ground"]))
        yield Difference(problem, f"add {shift:.2f} to the z of --origin")

    if _is_outside(scan, profile, "tilt", margin=_TILT_MARGIN):
        problem = f"its ground is tilted by {scan['tilt']:.1f} degrees, {_in_training(profile, 'tilt')}"
        yield Difference(problem, f"if the sensor is tilted, add {scan['roll']} {scan['pitch']} 0 to --rotation")

    if _is_outside(scan, profile, "intensity", factor=_INTENSITY_FACTOR) or _is_saturated(scan, profile):
        problem = f"nine tenths of its intensities are up to {scan['intensity']:.3g}"
        problem += f", {_in_training(profile, 'intensity')}"
        yield Difference(problem, "give the sensor's range with --intensity_range")
    if not profile and isinstance(settings, KittiSettings) and scan.get("intensity", 0) > _INTENSITY_FACTOR:
        problem = f"nine tenths of its intensities are up to {scan['intensity']:.3g}, and KITTI's end at 1"
        yield Difference(problem, "if the model was trained on KITTI, give the sensor's range with --intensity_range")

    if _is_outside(scan, profile, "points", factor=_POINTS_FACTOR):
        problem = f"it has {scan['points']:,.0f} points, {_in_training(profile, 'points')}"
        yield Difference(problem, "fine-tune on scans of this sensor")


def _is_outside(scan: Statistics, profile: Profile, name: str, factor: float = 1, margin: float = 0) -> bool:
    """Whether a statistic is outside the profile's span, once that is widened. One that either lacks is not."""
    if name not in profile or name not in scan:
        return False
    least, most = profile[name]
    return not least / factor - margin <= scan[name] <= most * factor + margin


def _is_saturated(scan: Statistics, profile: Profile) -> bool:
    """Whether INTENSITY_RANGE has clipped many intensities to 1, which hides how far off they are."""
    if scan.get("intensity") != 1 or "intensity" not in profile:
        return False
    _, most = profile["intensity"]
    return most < 0.9


def _in_training(profile: Profile, name: str) -> str:
    least, most = profile[name]
    return f"in training {least:.6g} to {most:.6g}"
