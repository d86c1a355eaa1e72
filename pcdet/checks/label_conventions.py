"""Which convention the labels follow, judged by the points that their boxes hold under each."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pcdet.datasets.box_points import box_masks
from pcdet.datasets.custom.conventions import LabelSettings
from pcdet.structures.geometry import Array, rotate_xy

MEANINGS = {
    "DEGREES": "headings are in degrees",
    "CLOCKWISE": "headings are clockwise",
    "SWAP_LENGTH_WIDTH": "length and width are swapped",
    "Z_AT_BOTTOM": "z is the bottom of a box",
}
READINGS = [
    LabelSettings.model_validate(dict(zip(MEANINGS, flags, strict=True)))
    for flags in itertools.product((False, True), repeat=4)
]
_LEAST_POINTS, _MOST_POINTS = 5, 2000  # around a box
_GROUND_SHARE = 0.12  # of a box's height: what lies that near to the lowest points is taken for ground
_FLAG_COST = 0.004  # of the fit; between readings that hold the same points, the simpler wins


class Verdict(NamedTuple):
    reading: LabelSettings
    fit_before: float  # 0 to 1: a box's points over the most that any reading gives it, on average
    fit: float
    boxes: int


def count_readings(points: Array, stored: Array) -> Array:
    """`[M, readings]`: the points above the ground in each of the boxes `[M, 7]`, as their files have them."""
    around = stored.copy()
    around[:, 3:5], around[:, 6] = 1.1 * np.linalg.norm(stored[:, 3:5], axis=1, keepdims=True), 0
    around[:, 2], around[:, 5] = stored[:, 2] + 0.2 * stored[:, 5], 1.6 * stored[:, 5]
    candidates = np.stack([reading.decode(stored) for reading in READINGS], axis=1)
    counts = np.zeros(candidates.shape[:2], int)
    for row, near in enumerate(box_masks(points, around)):
        own, boxes = points[np.flatnonzero(near)[:: 1 + near.sum() // _MOST_POINTS], :3], candidates[row, :, None]
        if len(own) >= _LEAST_POINTS:
            offsets = own[own[:, 2] > np.quantile(own[:, 2], 0.05) + _GROUND_SHARE * stored[row, 5]] - boxes[..., :3]
            beside = (np.abs(rotate_xy(offsets[..., :2], -boxes[..., 6])) <= boxes[..., 3:5] / 2).all(-1)
            counts[row] = (beside & (np.abs(offsets[..., 2]) <= boxes[..., 5] / 2)).sum(1)
    return counts


def better_reading(counts: Sequence[Array], current: LabelSettings) -> Verdict | None:
    """The reading that fits best, if it clearly beats the `current` one."""
    table = np.concatenate([np.zeros((0, len(READINGS)), int), *counts])
    if len(table := table[table.max(1) >= _LEAST_POINTS]) == 0:
        return None
    fits, flags = (table / table.max(1, keepdims=True)).mean(0), np.array([_flags(own) for own in READINGS])
    now = flags.tolist().index(_flags(current))
    best = int(np.argmax(fits - _FLAG_COST * (flags != flags[now]).sum(1)))
    wins, losses = (np.sum(table[:, a] > 1.15 * table[:, b] + 1) for a, b in ((best, now), (now, best)))
    # A sign test at three standard deviations; a box that is merely drawn loosely wins as often as it loses.
    if wins - losses <= 3 * np.sqrt(wins + losses) or wins < 3 * losses or fits[best] - fits[now] < 0.01:
        return None
    return Verdict(READINGS[best], float(fits[now]), float(fits[best]), len(table))


def _flags(reading: LabelSettings) -> list[bool]:
    return [getattr(reading, key.lower()) for key in MEANINGS]


def changed_flags(before: LabelSettings, after: LabelSettings) -> dict[str, bool]:
    return {key: new for key, old, new in zip(MEANINGS, _flags(before), _flags(after), strict=True) if old != new}
