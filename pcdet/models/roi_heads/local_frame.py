"""A RoI's own frame: its centre is the origin, and its heading is +x. Boxes are `[..., 7]`."""

import math

import torch
from torch import Tensor

from pcdet.models.targets.box_coder import SMALLEST_SIZE
from pcdet.structures.geometry import wrap_angle


def _turned(xyz: Tensor, angle: Tensor) -> Tensor:
    (x, y, z), cos, sin = xyz.unbind(-1), angle.cos(), angle.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos, z], dim=-1)


def into_frame(boxes: Tensor, rois: Tensor) -> Tensor:
    """The heading is folded to within a quarter turn: the first stage has settled which end is the front."""
    heading = wrap_angle(boxes[..., 6:] - rois[..., 6:], 0.5, math.pi)
    return torch.cat([_turned(boxes[..., :3] - rois[..., :3], -rois[..., 6]), boxes[..., 3:6], heading], dim=-1)


def out_of_frame(boxes: Tensor, rois: Tensor) -> Tensor:
    centre = _turned(boxes[..., :3], rois[..., 6]) + rois[..., :3]
    return torch.cat([centre, boxes[..., 3:6], boxes[..., 6:] + rois[..., 6:]], dim=-1)


def as_anchors(rois: Tensor) -> Tensor:
    """Each in its own frame."""
    return torch.nn.functional.pad(rois[..., 3:6].clamp(min=SMALLEST_SIZE), (3, 1))


def lattice(boxes: Tensor, steps: Tensor) -> Tensor:
    """`[..., len(steps) ** 3, 3]`: the points at these shares of each size from the centre, x slowest."""
    shares = torch.cartesian_prod(steps, steps, steps)
    return _turned(shares * boxes[..., None, 3:6], boxes[..., 6:]) + boxes[..., None, :3]


def grid_points(rois: Tensor, size: int) -> Tensor:
    """`rois: [B, R, 7]` -> `[B, R * size ** 3, 3]`: the centres of equal cells."""
    return lattice(rois, (torch.arange(size, device=rois.device, dtype=rois.dtype) + 0.5) / size - 0.5).flatten(1, 2)
