"""Merges a scan with earlier ones, which gives a model denser objects and a hint of their motion."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeFloat, field_validator

from pcdet.config.settings import Settings
from pcdet.errors import ConfigError
from pcdet.structures.geometry import Array, transform_points

MAX_SCANS = 100  # in one frame
LONGEST_LAG = 60  # seconds


class SequenceSettings(Settings):
    """`DATA_CONFIG.SEQUENCE_CONFIG`: which earlier scans are merged into each frame."""

    enabled: bool = True
    """Whether to merge any."""

    sample_offset: tuple[int, Literal[0]]
    """The first and the last scan, counted from the present one: `[-3, 0]` adds three. At the start of a recording its
    first scan is repeated. Each point gets one more feature, the seconds by which it is older than the present scan."""

    onehot_timestamp: bool = False
    """Whether a feature for each scan, the present one first, takes the place of that time."""

    ego_radius: NonNegativeFloat = 1.0
    """Earlier scans lose their points within so many metres of the origin in x and y: the vehicle's own returns."""

    @field_validator("sample_offset")
    @classmethod
    def _check_offset(cls, offset: tuple[int, int]) -> tuple[int, int]:
        if not -MAX_SCANS < offset[0] <= 0:
            raise ValueError(f"the first scan must be from {1 - MAX_SCANS} to 0")
        return offset

    @property
    def earlier_scans(self) -> int:
        """How many are merged with the present one."""
        return -self.sample_offset[0]

    @property
    def time_columns(self) -> int:
        """How many features say which scan a point is from."""
        if self.onehot_timestamp:
            return 1 + self.earlier_scans
        return 1


NO_SEQUENCE = SequenceSettings.model_validate({"ENABLED": False, "SAMPLE_OFFSET": [0, 0]})


class EarlierScan(NamedTuple):
    """A scan that is to be merged into a later one.

    Attributes:
        points: float32 `[N, C]` in its own frame.
        now_from_then: `[4, 4]` from that frame to the later scan's.
        lag: The seconds between the two.
    """

    points: Array
    now_from_then: Array
    lag: float


def merge_scans(
    present: Array,
    earlier: Sequence[EarlierScan],
    ego_radius: float,
    ego_frame: Literal["then", "now"] = "then",
    one_hot: bool = False,
) -> Array:
    """Join scans in the frame of the present one.

    Args:
        present: float32 `[N, C]`.
        earlier: The other scans. Their points are not changed.
        ego_radius: Those lose their points within so many metres of the origin, in x and in y.
        ego_frame: Whether that is the origin when they were taken, or the present one.
        one_hot: Whether to mark each point's scan with a column for each, and not with its lag.

    Returns:
        float32 `[P, C + 1]`, or with `one_hot` `[P, C + scans]`: the present points, and then each earlier scan's.
    """
    parts = [present]
    for scan in earlier:
        points = scan.points
        if ego_frame == "then":
            points = _off_the_vehicle(points, ego_radius)
        else:
            points = points.copy()
        points[:, :3] = transform_points(scan.now_from_then, points[:, :3])
        if ego_frame == "now":
            points = _off_the_vehicle(points, ego_radius)
        parts.append(points)

    marks = np.array([[0.0], *([scan.lag] for scan in earlier)])
    if one_hot:
        marks = np.eye(len(parts))
    columns = present.shape[1]
    merged = np.empty((sum(map(len, parts)), columns + marks.shape[1]), np.float32)
    start = 0
    for points, mark in zip(parts, marks, strict=True):
        merged[start : start + len(points), :columns] = points
        merged[start : start + len(points), columns:] = mark
        start += len(points)
    return merged


def as_present_scan(points: Array, sequence: SequenceSettings) -> None:
    """Mark a lone scan's points `[N, C]` as the present ones, in place, for a model that takes merged scans.

    Points that the user has merged keep their times.
    """
    if not sequence.enabled:
        return
    marks = points[:, -sequence.time_columns :]
    if sequence.onehot_timestamp and not (marks.sum(axis=1) == 1).all():
        marks[:] = np.eye(sequence.time_columns)[0]
    if not sequence.onehot_timestamp and not ((marks >= 0) & (marks <= LONGEST_LAG)).all():  # a sensor's own clock
        marks[:] = 0


def check_feature_count(features: Sequence[str], stored: Sequence[str], sequence: SequenceSettings) -> None:
    """Raise a `ConfigError` unless `src_feature_list` names a data set's `stored` features and the time's."""
    expected = list(stored)
    if sequence.enabled and sequence.onehot_timestamp:
        expected += [f"scan_{number}" for number in range(sequence.time_columns)]
    elif sequence.enabled:
        expected.append("timestamp")
    if len(features) != len(expected):
        problem = f"src_feature_list names {len(features)} features, and the points have {len(expected)}"
        raise ConfigError(problem, fix=f"list {', '.join(expected)}")


def _off_the_vehicle(points: Array, radius: float) -> Array:
    is_kept = (np.abs(points[:, 0]) >= radius) | (np.abs(points[:, 1]) >= radius)
    return points.compress(is_kept, axis=0)
