"""Whether a scan looks like those that a model was trained on."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pcdet.datasets.scene import finite_points, within
from pcdet.datasets.settings import DataSettings
from pcdet.datasets.source import Source
from pcdet.errors import DataError
from pcdet.structures.geometry import Array

Profile = Mapping[str, Sequence[float]]  # for each of a few statistics, the least and the most among some frames
_PROFILED_FRAMES = 12
_GROUND_CELLS = 24  # along each axis


def spread_over(count: int, most: int) -> list[int]:
    """Up to `most` indices, evenly."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int)).tolist()


def ground_height(xyz: Array) -> float:
    """The lowest point in each patch, at the median over the points. `xyz` is finite and not empty."""
    low, high = np.quantile(xyz[:, :2], [0.02, 0.98], axis=0)
    x, y = ((xyz[:, :2] - low) / (high - low).clip(min=1e-6) * _GROUND_CELLS).clip(0, _GROUND_CELLS - 1).astype(int).T
    lowest = np.full(_GROUND_CELLS**2, np.inf)
    np.minimum.at(lowest, x * _GROUND_CELLS + y, xyz[:, 2])
    return float(np.median(lowest[x * _GROUND_CELLS + y]))


def _statistics(points: Array, settings: DataSettings) -> dict[str, float]:
    if len(points) == 0:
        return {}
    some, features = points[:: 1 + len(points) // 20_000], settings.point_feature_encoding
    found = {
        "points": float(len(points)),
        "in_range": float(within(some, settings.point_cloud_range).mean()),
        "ground": ground_height(some),
    }
    if "intensity" in features.used_feature_list:
        found["intensity"] = float(np.quantile(some[:, features.src_feature_list.index("intensity")], 0.9))
    return found


def profile_of(source: Source) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {}
    for index in spread_over(len(source), _PROFILED_FRAMES):
        try:
            points = finite_points(source.points(index))
        except DataError:
            continue
        for name, value in _statistics(points, source.settings).items():
            values.setdefault(name, []).append(round(value, 3))
    return {name: [min(own), max(own)] for name, own in values.items()}


def differences(points: Array, trained: Profile, settings: DataSettings) -> Iterator[tuple[str, str]]:
    """(What differs, the fix), for finite `points` in the model's frame. With no profile only the range counts."""
    own, bounds = _statistics(points, settings), settings.point_cloud_range

    def is_outside(name: str, factor: float, margin: float = 0) -> bool:
        if name not in trained or name not in own:
            return False
        return not trained[name][0] / factor - margin <= own[name] <= trained[name][1] * factor + margin

    def usual(name: str) -> str:
        return "in training {:.6g} to {:.6g}".format(*trained[name])

    if own.get("in_range", 0) <= trained.get("in_range", [0])[0] / 4:
        share = f"{own.get('in_range', 0):.0%} of its {len(points):,} points"
        yield f"{share} are in the model's range {list(bounds)}", "check its units, --origin and --columns"
    if is_outside("ground", 1, margin=0.12 * (bounds[5] - bounds[2])):
        shift = own["ground"] - float(np.mean(trained["ground"]))
        yield f"its ground is at z = {own['ground']:.2f}, {usual('ground')}", f"add {shift:.2f} to the z of --origin"
    if is_outside("intensity", 2.5) or (own.get("intensity") == 1 and trained.get("intensity", [1, 1])[1] < 0.9):
        problem = f"nine tenths of its intensities are up to {own['intensity']:.3g}, {usual('intensity')}"
        yield problem, "give the sensor's range with --intensity_range"
    if is_outside("points", 6):
        yield f"it has {own['points']:,.0f} points, {usual('points')}", "fine-tune on scans of this sensor"
