"""Which points lie in which boxes, in bounded memory. One mask of 3,000 boxes and 1.2 M points would take 3.6 GB."""

from collections.abc import Iterator

import numpy as np
import torch

from pcdet.ops import points_in_boxes
from pcdet.structures.geometry import Array

_LARGEST_MASK = 32 << 20  # pairs of a box and a point, at one byte each


def box_masks(points: Array, boxes: Array, margin: float = 0.0) -> Iterator[Array]:
    """For each of `boxes: [M, 7 or more]` in turn, a bool mask `[N]` of the `points: [N, 3 or more]` in it.

    `margin` (metres) widens each side in x and y.
    """
    for block in _mask_blocks(points, boxes, margin):
        yield from block


def in_any_box(points: Array, boxes: Array, margin: float = 0.0) -> Array:
    """bool `[N]`."""
    inside = np.zeros(len(points), bool)
    for block in _mask_blocks(points, boxes, margin):
        inside |= np.logical_or.reduce(block)
    return inside


def first_box(points: Array, boxes: Array, margin: float = 0.0) -> Array:
    """int64 `[N]`: the first box that holds each point, or -1."""
    owners = np.full(len(points), -1, np.int64)
    for box, mask in enumerate(box_masks(points, boxes, margin)):
        rows = np.flatnonzero(mask)
        owners[rows[owners[rows] < 0]] = box
    return owners


def _mask_blocks(points: Array, boxes: Array, margin: float) -> Iterator[Array]:
    boxes_in_block = max(1, _LARGEST_MASK // max(1, len(points)))
    for start in range(0, len(boxes), boxes_in_block):
        block = boxes[start : start + boxes_in_block]
        yield points_in_boxes(torch.from_numpy(points), torch.from_numpy(block), margin).numpy()
