"""Which convention the labels follow, judged by the points that their boxes hold under each.

Labelling tools disagree on four things, so a stored box has sixteen possible meanings. Under the right one it holds
its object's points, and under a wrong one it loses some of them.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pcdet.datasets.box_points import box_masks
from pcdet.datasets.conventions import LabelSettings
from pcdet.structures.geometry import Array, rotate_xy

# The flags of DATA_CONFIG.LABELS, and what each says when it is set.
MEANINGS = {
    "DEGREES": "headings are in degrees",
    "CLOCKWISE": "headings are clockwise",
    "SWAP_LENGTH_WIDTH": "length and width are swapped",
    "Z_AT_BOTTOM": "z is the bottom of a box",
}
CONVENTIONS = [
    LabelSettings.model_validate(dict(zip(MEANINGS, flags, strict=True)))
    for flags in itertools.product((False, True), repeat=len(MEANINGS))
]

_MIN_POINTS = 5  # around a box, for it to say anything
_MAX_POINTS = 2000  # around a box; more are thinned
_GROUND_SHARE = 0.12  # of a box's height: what lies that near to the lowest points is taken for ground
_FLAG_COST = 0.004  # of the fit; between conventions that hold the same points, the one with fewer changes wins
_MIN_GAIN = 0.01  # of the fit


class BetterConvention(NamedTuple):
    """A convention under which the labels hold more of their points than they do now.

    Attributes:
        convention: Its flags.
        fit_before: From 0 to 1, under the current convention: a box's points over the most that any convention gives
            it, on average.
        fit: The same under this convention.
        num_boxes: How many boxes had enough points to be judged.
    """

    convention: LabelSettings
    fit_before: float
    fit: float
    num_boxes: int


def count_points_by_convention(points: Array, stored_boxes: Array) -> Array:
    """Count the points above the ground in each box, under each of `CONVENTIONS`.

    Args:
        points: `[N, 3 or more]`.
        stored_boxes: `[M, 7]`, as their files have them.

    Returns:
        `[M, 16]` counts, which are 0 for a box with hardly a point near it.
    """
    candidates = np.stack([convention.decode(stored_boxes) for convention in CONVENTIONS], axis=1)
    counts = np.zeros(candidates.shape[:2], int)
    for row, is_near in enumerate(box_masks(points, _enclosing_boxes(stored_boxes))):
        stride = 1 + is_near.sum() // _MAX_POINTS
        xyz = points[np.flatnonzero(is_near)[::stride], :3]
        if len(xyz) < _MIN_POINTS:
            continue
        # The ground would fill a box under any convention.
        ground_top = np.quantile(xyz[:, 2], 0.05) + _GROUND_SHARE * stored_boxes[row, 5]
        counts[row] = _count_inside(xyz[xyz[:, 2] > ground_top], candidates[row])
    return counts


def _enclosing_boxes(stored_boxes: Array) -> Array:
    """`[M, 7]`: around each box, one that holds it at any heading, whether its z is the centre or the bottom."""
    diagonals = np.linalg.norm(stored_boxes[:, 3:5], axis=1, keepdims=True)
    heights = stored_boxes[:, 5]
    enclosing = stored_boxes.copy()
    enclosing[:, 2] = stored_boxes[:, 2] + 0.2 * heights
    enclosing[:, 3:5] = 1.1 * diagonals
    enclosing[:, 5] = 1.6 * heights
    enclosing[:, 6] = 0
    return enclosing


def _count_inside(xyz: Array, boxes: Array) -> Array:
    """`[K]`: how many of the points `[N, 3]` are in each of the boxes `[K, 7]`."""
    boxes = boxes[:, None]
    offsets = xyz - boxes[..., :3]
    offsets_in_box = rotate_xy(offsets[..., :2], -boxes[..., 6])
    in_footprint = (np.abs(offsets_in_box) <= boxes[..., 3:5] / 2).all(-1)
    in_height = np.abs(offsets[..., 2]) <= boxes[..., 5] / 2
    return (in_footprint & in_height).sum(1)


def better_convention(counts: Sequence[Array], current: LabelSettings) -> BetterConvention | None:
    """Find the convention that fits best, if it clearly beats the current one.

    Args:
        counts: What `count_points_by_convention` gave for each of some frames.
        current: The convention that the config states.
    """
    box_counts = np.concatenate([np.zeros((0, len(CONVENTIONS)), int), *counts])
    box_counts = box_counts[box_counts.max(1) >= _MIN_POINTS]
    if len(box_counts) == 0:
        return None

    fits = (box_counts / box_counts.max(1, keepdims=True)).mean(0)
    flag_changes = np.array([len(changed_flags(current, convention)) for convention in CONVENTIONS])
    now = int(flag_changes.argmin())
    best = int(np.argmax(fits - _FLAG_COST * flag_changes))
    if fits[best] - fits[now] < _MIN_GAIN or not _wins_clearly(box_counts[:, best], box_counts[:, now]):
        return None
    return BetterConvention(CONVENTIONS[best], float(fits[now]), float(fits[best]), len(box_counts))


def _wins_clearly(counts: Array, rival_counts: Array) -> bool:
    """A sign test at three standard deviations; a box that is merely drawn loosely wins as often as it loses."""
    wins, losses = wins_and_losses(counts, rival_counts)
    return bool(wins - losses > 3 * np.sqrt(wins + losses) and wins >= 3 * losses)


def wins_and_losses(counts: Array, rival_counts: Array) -> tuple[int, int]:
    """How many boxes hold notably more points under one reading `[M]` than under its rival, and how many fewer."""
    wins = np.count_nonzero(counts > 1.15 * rival_counts + 1)
    losses = np.count_nonzero(rival_counts > 1.15 * counts + 1)
    return int(wins), int(losses)


def sideways_remedy(counts: Sequence[Array], current: LabelSettings) -> tuple[str, bool]:
    """The key of DATA_CONFIG.LABELS to change, and its new value, if vehicles come out wider than long.

    Either the boxes are right and face sideways, or their sizes are swapped. Even a few boxes tell which.
    """
    totals = np.concatenate([np.zeros((0, len(CONVENTIONS)), int), *counts]).sum(axis=0)
    changes = [list(changed_flags(current, convention)) for convention in CONVENTIONS]
    if totals[changes.index(["SWAP_LENGTH_WIDTH"])] > totals[changes.index([])]:
        return "SWAP_LENGTH_WIDTH", not current.swap_length_width
    return "FACING_Y", not current.facing_y


def changed_flags(before: LabelSettings, after: LabelSettings) -> dict[str, bool]:
    """The keys of DATA_CONFIG.LABELS that turn one convention into another."""
    changes = {}
    for key in MEANINGS:
        value = getattr(after, key.lower())
        if value != getattr(before, key.lower()):
            changes[key] = value
    return changes
