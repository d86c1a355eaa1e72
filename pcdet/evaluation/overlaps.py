"""Finds the labels and detections that overlap, in a split that is too large to pair all boxes of each frame."""

from typing import NamedTuple

import numpy as np
import torch

from pcdet.jit import kernel
from pcdet.ops import boxes_iou_3d
from pcdet.ops.backend import on_the_host
from pcdet.structures.geometry import Array

_BOXES_AT_ONCE = 100_000


class Overlaps(NamedTuple):
    """P pairs of a box of one set and a box of another, sorted by the first and then by the second.

    Attributes:
        rows_of_a: `[P]`.
        rows_of_b: `[P]`.
        ious: `[P]` in 3D.
    """

    rows_of_a: Array
    rows_of_b: Array
    ious: Array

    def where(self, is_kept: Array) -> "Overlaps":
        """Select some pairs."""
        return Overlaps(*(values[is_kept] for values in self))


def find_overlaps(a: Array, groups_of_a: Array, b: Array, groups_of_b: Array, min_iou: float) -> Overlaps:
    """Pair the boxes that are in the same group, and overlap by at least `min_iou`, which must be above 0.

    Args:
        a: `[A, 7]` float64 boxes.
        groups_of_a: `[A]` integers, such as each box's frame.
        b: `[B, 7]` float64 boxes.
        groups_of_b: `[B]`.
        min_iou: In 3D.
    """
    b_by_group = np.argsort(groups_of_b, kind="stable")
    sorted_groups = groups_of_b[b_by_group]
    circles_of_b = _circles(b)[b_by_group]

    parts = [Overlaps(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0))]
    for start in range(0, len(a), _BOXES_AT_ONCE):
        boxes = a[start : start + _BOXES_AT_ONCE]
        groups = groups_of_a[start : start + _BOXES_AT_ONCE]
        firsts = np.searchsorted(sorted_groups, groups, "left")
        ends = np.searchsorted(sorted_groups, groups, "right")
        rows, positions = np.array(_touching_circles(_circles(boxes), circles_of_b, firsts, ends), np.int32)
        rows_of_b = b_by_group[positions].astype(np.int32)
        with on_the_host():
            ious = boxes_iou_3d(torch.from_numpy(boxes[rows]), torch.from_numpy(b[rows_of_b]), aligned=True).numpy()
        parts.append(Overlaps(rows + start, rows_of_b, ious).where(ious >= min_iou))
    return Overlaps(*map(np.concatenate, zip(*parts, strict=True)))


def _circles(boxes: Array) -> Array:
    """`[N, 3]`: x, y and the radius of the circle around each footprint."""
    return np.column_stack([boxes[:, :2], np.hypot(boxes[:, 3], boxes[:, 4]) / 2])


@kernel
def _touching_circles(a: Array, b: Array, firsts: Array, ends: Array) -> tuple[Array, Array]:
    """Each circle of `a` is tried against the rows of `b` from its first to before its end."""
    rows_of_a = []
    rows_of_b = []
    for one in range(len(a)):
        for other in range(firsts[one], ends[one]):
            squared_distance = (a[one, 0] - b[other, 0]) ** 2 + (a[one, 1] - b[other, 1]) ** 2
            if squared_distance <= (a[one, 2] + b[other, 2]) ** 2:
                rows_of_a.append(one)
                rows_of_b.append(other)
    return np.array(rows_of_a, np.int64), np.array(rows_of_b, np.int64)
