"""OpenPCDet's points-in-boxes functions. Whatever their names say, they run on the device of their arguments.

A box is a row of x, y, z (its centre), dx, dy, dz (its size, in metres) and the heading (in radians).
"""

import numpy as np
import torch
from torch import Tensor

from pcdet.ops import points_in_boxes
from pcdet.structures.geometry import Array

# Metres by which OpenPCDet's two functions widen a box on each side.
_CPU_MARGIN = 1e-2
_GPU_MARGIN = 1e-5


def points_in_boxes_cpu(points: Tensor | Array, boxes: Tensor | Array) -> Tensor | Array:
    """Finds which points lie in which boxes, with a margin of 1 cm at the sides.

    Args:
        points: `[P, 3]` in metres.
        boxes: `[N, 7]`.

    Returns:
        `[N, P]` int32, of 0 and 1. It is an array if `points` is one.
    """
    inside = points_in_boxes(torch.as_tensor(points), torch.as_tensor(boxes), margin=_CPU_MARGIN).int()
    if isinstance(points, np.ndarray):
        return inside.numpy()
    return inside


def points_in_boxes_gpu(points: Tensor, boxes: Tensor) -> Tensor:
    """Finds the first box that holds each point, for a batch of frames.

    Args:
        points: `[B, P, 3]` in metres.
        boxes: `[B, N, 7]`.

    Returns:
        `[B, P]` int32: the box's index, or -1.
    """
    masks = []
    for frame_points, frame_boxes in zip(points, boxes, strict=True):
        masks.append(points_in_boxes(frame_points, frame_boxes, margin=_GPU_MARGIN))
    # An extra box holds every point, so that there always is a first.
    inside = torch.nn.functional.pad(torch.stack(masks).to(torch.uint8), (0, 0, 0, 1), value=1)
    first = inside.argmax(1)
    return first.where(first < boxes.shape[1], -1).int()
