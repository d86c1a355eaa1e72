"""A RoI's local frame: its centre is the origin, and its heading is +x.

A second stage predicts in this frame, so that what it learns does not depend on where an object is or which way it
faces. Boxes are `[..., 7]`, in metres and radians.
"""

import math

import torch
from torch import Tensor

from pcdet.models.targets.box_coder import SMALLEST_SIZE
from pcdet.structures.geometry import wrap_angle


def points_into_frame(xyz: Tensor, boxes: Tensor) -> Tensor:
    """Express each of the points `[..., 3]` in its box's frame."""
    return _rotated(xyz - boxes[..., :3], -boxes[..., 6])


def into_frame(boxes: Tensor, rois: Tensor) -> Tensor:
    """Express each box in its RoI's frame.

    The heading is folded to within a quarter turn: the first stage has settled which end is the front.
    """
    centres = points_into_frame(boxes[..., :3], rois)
    headings = wrap_angle(boxes[..., 6:] - rois[..., 6:], 0.5, math.pi)
    return torch.cat([centres, boxes[..., 3:6], headings], dim=-1)


def out_of_frame(boxes: Tensor, rois: Tensor) -> Tensor:
    """Take each box from its RoI's frame back to the LiDAR frame."""
    centres = _rotated(boxes[..., :3], rois[..., 6]) + rois[..., :3]
    return torch.cat([centres, boxes[..., 3:6], boxes[..., 6:] + rois[..., 6:]], dim=-1)


def as_anchors(rois: Tensor) -> Tensor:
    """Each RoI in its local frame, where only its size is left. Residuals are coded against these."""
    sizes = rois[..., 3:6].clamp(min=SMALLEST_SIZE)
    return torch.nn.functional.pad(sizes, (3, 1))


def lattice(boxes: Tensor, steps: Tensor) -> Tensor:
    """Lay a lattice of points over each box.

    Args:
        boxes: `[..., 7]`.
        steps: `[S]`, the offsets from the centre along each of a box's axes, as shares of its size.

    Returns:
        `[..., S ** 3, 3]`, in the boxes' frame of reference. The box's x varies slowest.
    """
    shares = torch.cartesian_prod(steps, steps, steps)
    offsets = _rotated(shares * boxes[..., None, 3:6], boxes[..., 6:])
    return offsets + boxes[..., None, :3]


def grid_points(rois: Tensor, size: int) -> Tensor:
    """Cut each RoI into equal cells, and give their centres: `[B, R, 7]` -> `[B, R * size ** 3, 3]`."""
    cells = torch.arange(size, device=rois.device, dtype=rois.dtype)
    return lattice(rois, (cells + 0.5) / size - 0.5).flatten(1, 2)


def _rotated(xyz: Tensor, angle: Tensor) -> Tensor:
    """Turn `[..., 3]` counter-clockwise about z."""
    x, y, z = xyz.unbind(-1)
    cos = angle.cos()
    sin = angle.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos, z], dim=-1)
