"""Votes: the box that each site of a sparse 3D tensor predicts for the object that it is on.

A vote's code has 10 values: the way from the site to the object's centre along x, y and z; the logarithms of the
length, the width and the height; the cosine and sine of twice the heading; and those of the heading. Lengths are in
cells, so that a code means the same at any scale.

Twice the heading is the box's axis, which a scan shows clearly. The heading itself only picks an end of that axis. So
doubt about which end is the front does not turn the box.
"""

from typing import NamedTuple

import torch
from torch import Tensor

CODE_SIZE = 10

# A site's points can be on an object although its middle is this far outside the box, in cells.
_SIDE_MARGIN = 0.7
_HEIGHT_MARGIN = 0.5
_LARGEST_LOG_SIZE = 8  # an untrained head's sizes could otherwise overflow


class Votes(NamedTuple):
    """The predictions of R sites.

    Attributes:
        frames: `[R]` int64.
        positions: `[R, 3]`: the sites' middles, in metres.
        cell: `[3]`: a site's size, in metres.
        codes: `[R, 10]`.
        object_logits: `[R]`: whether the site is on an object.
        iou_logits: `[R]`: the 3D IoU of its box with that object.
    """

    frames: Tensor
    positions: Tensor
    cell: Tensor
    codes: Tensor
    object_logits: Tensor
    iou_logits: Tensor

    def boxes(self) -> Tensor:
        """`[R, 7]`, in metres and radians."""
        return decode(self.codes, self.positions, self.cell)


class Assignment(NamedTuple):
    """The object that each of R sites is on.

    Attributes:
        is_on_object: `[R]` bool. Where it is false, the others are finite stand-ins.
        gt_boxes: `[R, 7]`.
        siblings: `[R]`: how many sites are on that object.
    """

    is_on_object: Tensor
    gt_boxes: Tensor
    siblings: Tensor


def is_object(gt_boxes: Tensor) -> Tensor:
    """`[B, M]` bool: the rows of `gt_boxes: [B, M, 8]` that are neither padding nor broken."""
    return (gt_boxes[..., -1] > 0) & (gt_boxes[..., 3:6] > 0).all(-1) & gt_boxes[..., :7].isfinite().all(-1)


def assign(positions: Tensor, frames: Tensor, gt_boxes: Tensor, cell: Tensor) -> Assignment:
    """Give each site to the box that it lies deepest in, if it touches any.

    Args:
        positions: `[R, 3]`: the sites' middles, in metres.
        frames: `[R]` int64.
        gt_boxes: `[B, M, 8]`: a box, and its class counted from 1. Rows of zeros are padding, and M is not 0.
        cell: `[3]`: the size of a site, in metres.
    """
    is_used = is_object(gt_boxes)
    gt_boxes = gt_boxes.where(is_used[..., None], 1)
    x, y, z, length, width, height, heading, _ = gt_boxes.unbind(2)

    dx = positions[:, 0:1] - x[frames]
    dy = positions[:, 1:2] - y[frames]
    cos = heading.cos()[frames]
    sin = heading.sin()[frames]
    past_an_end = (dx * cos + dy * sin).abs() - (length / 2)[frames]
    past_a_side = (dy * cos - dx * sin).abs() - (width / 2)[frames]
    is_at_its_height = (positions[:, 2:3] - z[frames]).abs() <= (height / 2 + _HEIGHT_MARGIN * cell[2])[frames]
    outside = past_an_end.maximum(past_a_side).where(is_at_its_height & is_used[frames], torch.inf)
    least_outside, nearest = outside.min(1)

    is_on_object = least_outside <= _SIDE_MARGIN * cell[:2].max()
    objects = frames * gt_boxes.shape[1] + nearest
    counts = positions.new_zeros(is_used.numel()).index_add_(0, objects, is_on_object.to(positions.dtype))
    matched = gt_boxes.flatten(0, 1)[objects]
    return Assignment(is_on_object, matched[:, :7], counts[objects].clamp(min=1))


def encode(boxes: Tensor, positions: Tensor, cell: Tensor) -> Tensor:
    """The codes `[..., 10]` of `boxes: [..., 7]`, for sites at `positions: [..., 3]` of the size `cell: [3]`."""
    heading = boxes[..., 6:7]
    angles = [(2 * heading).cos(), (2 * heading).sin(), heading.cos(), heading.sin()]
    return torch.cat([(boxes[..., :3] - positions) / cell, (boxes[..., 3:6] / cell).log(), *angles], dim=-1)


def decode(codes: Tensor, positions: Tensor, cell: Tensor) -> Tensor:
    """The inverse of `encode`. The headings are from -pi / 2 to 3 pi / 2."""
    centres = positions + codes[..., :3] * cell
    sizes = codes[..., 3:6].clamp(-_LARGEST_LOG_SIZE, _LARGEST_LOG_SIZE).exp() * cell
    axis = torch.atan2(codes[..., 7:8], codes[..., 6:7]) / 2
    faces_back = axis.cos() * codes[..., 8:9] + axis.sin() * codes[..., 9:10] < 0
    return torch.cat([centres, sizes, axis + torch.pi * faces_back], dim=-1)


def box_errors(codes: Tensor, target_codes: Tensor, gt_boxes: Tensor, cell: Tensor) -> Tensor:
    """`[R, 10]`: each value's error. The centre's is along the box's own axes, as a share of its size, like an IoU."""
    errors = codes - target_codes
    dx, dy, dz = (errors[:, :3] * cell).unbind(1)
    cos = gt_boxes[:, 6].cos()
    sin = gt_boxes[:, 6].sin()
    along_axes = torch.stack([dx * cos + dy * sin, dy * cos - dx * sin, dz], dim=1)
    return torch.cat([along_axes / gt_boxes[:, 3:6].maximum(2 * cell), errors[:, 3:]], dim=1)
