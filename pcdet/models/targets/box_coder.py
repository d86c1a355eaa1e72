"""Boxes as residuals from anchors (VoxelNet; Zhou and Tuzel, 2018), and headings as coarse direction bins."""

import math

import torch
from torch import Tensor

from pcdet.structures.geometry import wrap_angle

SMALLEST_SIZE = 1e-5  # metres; keeps the logarithm finite


def encode_boxes(boxes: Tensor, anchors: Tensor, sincos: bool = False) -> Tensor:
    """Express boxes relative to their anchors, so that large and small classes have targets of one magnitude.

    Args:
        boxes: `[..., 7 or 9]`.
        anchors: `[..., 7]`.
        sincos: Whether the heading takes two values, the differences of the cosines and of the sines.

    Returns:
        The codes: the centre's offset in anchor sizes, the logarithms of the sizes' ratios, the heading's
        difference, and any velocities as they are.
    """
    centre = (boxes[..., :3] - anchors[..., :3]) / offset_unit(anchors[..., 3:6])
    size = (boxes[..., 3:6].clamp(min=SMALLEST_SIZE) / anchors[..., 3:6]).log()
    heading = _heading_code(boxes, sincos) - _heading_code(anchors, sincos)
    return torch.cat([centre, size, heading, boxes[..., 7:]], dim=-1)


def decode_boxes(codes: Tensor, anchors: Tensor, sincos: bool = False) -> Tensor:
    """The inverse of `encode_boxes`: boxes `[..., 7 or 9]`."""
    centre = codes[..., :3] * offset_unit(anchors[..., 3:6]) + anchors[..., :3]
    size = codes[..., 3:6].exp() * anchors[..., 3:6]
    anchor_heading = _heading_code(anchors, sincos)
    heading_end = 6 + anchor_heading.shape[-1]
    heading = codes[..., 6:heading_end] + anchor_heading
    if sincos:
        heading = heading[..., 1:].atan2(heading[..., :1])
    return torch.cat([centre, size, heading, codes[..., heading_end:]], dim=-1)


def direction_bin(heading: Tensor, offset: float, bins: int) -> Tensor:
    """Which of `bins` equal sectors, counted from `offset` radians, holds each heading.

    A box looks the same after a half turn, so regression learns only its axis. The bin says which end is the front
    (SECOND; Yan et al., 2018).
    """
    sector = wrap_angle(heading - offset, 0.0) / (2 * math.pi / bins)
    return sector.nan_to_num(0).floor().clamp(0, bins - 1).long()  # NaN would pass through clamp


def turn_into_bin(heading: Tensor, chosen: Tensor, offset: float, limit_offset: float, bins: int) -> Tensor:
    """Turn each heading by whole sectors until it lies in the `chosen` one of `direction_bin`."""
    period = 2 * math.pi / bins
    within_sector = wrap_angle(heading - offset, limit_offset, period)
    return within_sector + offset + period * chosen


def offset_unit(sizes: Tensor) -> Tensor:
    """`[..., 3]` metres, for anchors of these sizes: the footprint's diagonal for x and y, and the height for z."""
    diagonal = sizes[..., :2].norm(dim=-1, keepdim=True)
    return torch.cat([diagonal, diagonal, sizes[..., 2:]], dim=-1)


def _heading_code(boxes: Tensor, sincos: bool) -> Tensor:
    heading = boxes[..., 6:7]
    if sincos:
        return torch.cat([heading.cos(), heading.sin()], dim=-1)
    return heading
