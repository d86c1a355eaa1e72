"""Which points lie in which boxes, in bounded memory. One mask of 3,000 boxes and 1.2 M points would take 3.6 GB.

Each function takes `points: [N, 3 or more]`, `boxes: [M, 7 or more]`, and a `margin` in metres that widens each side of
a box in x and y.
"""

from collections.abc import Iterator

import numpy as np
import torch

from pcdet.ops import points_in_boxes
from pcdet.structures.geometry import Array

_LARGEST_MASK = 32 << 20  # pairs of a box and a point, at one byte each


def box_masks(points: Array, boxes: Array, margin: float = 0.0) -> Iterator[Array]:
    """For each box in turn, a bool mask `[N]` of the points in it."""
    for block in _mask_blocks(points, boxes, margin):
        yield from block


def in_any_box(points: Array, boxes: Array, margin: float = 0.0) -> Array:
    """A bool mask `[N]` of the points that lie in at least one box."""
    inside = np.zeros(len(points), bool)
    for block in _mask_blocks(points, boxes, margin):
        inside |= np.logical_or.reduce(block)
    return inside


def first_box(points: Array, boxes: Array, margin: float = 0.0) -> Array:
    """The index of the first box that holds each point, or -1, as int64 `[N]`."""
    box_indices = np.full(len(points), -1, np.int64)
    for box, mask in enumerate(box_masks(points, boxes, margin)):
        rows = np.flatnonzero(mask)
        unassigned_rows = rows[box_indices[rows] < 0]
        box_indices[unassigned_rows] = box
    return box_indices


def object_points(points: Array, boxes: Array, margin: float = 0.0) -> tuple[Array, Array]:
    """The rows `[K]` of the points that lie in a box, and the index `[K]` of the first such box of each."""
    box_indices = first_box(points, boxes, margin)
    rows = np.flatnonzero(box_indices >= 0)
    return rows, box_indices[rows]


def _mask_blocks(points: Array, boxes: Array, margin: float) -> Iterator[Array]:
    """The rows of the whole mask `[M, N]`, as many at a time as fit in `_LARGEST_MASK`."""
    boxes_in_block = max(1, _LARGEST_MASK // max(1, len(points)))
    for start in range(0, len(boxes), boxes_in_block):
        block = boxes[start : start + boxes_in_block]
        yield points_in_boxes(torch.from_numpy(points), torch.from_numpy(block), margin).numpy()
