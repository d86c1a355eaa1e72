"""Boxes `[..., 7 or 9]` as offsets from anchors `[..., 7]`, and headings as coarse direction bins."""

import math

import torch
from torch import Tensor

from pcdet.structures.geometry import wrap_angle

SMALLEST_SIZE = 1e-5  # metres; keeps the logarithm finite


def _scale(sizes: Tensor) -> Tensor:
    """The footprint's diagonal for x and y, and the height for z."""
    diagonal = sizes[..., :2].norm(dim=-1, keepdim=True)
    return torch.cat([diagonal, diagonal, sizes[..., 2:]], dim=-1)


def encode_boxes(boxes: Tensor, anchors: Tensor, sincos: bool = False) -> Tensor:
    """With `sincos` the heading takes two values. Velocities follow as they are."""
    centre = (boxes[..., :3] - anchors[..., :3]) / _scale(anchors[..., 3:6])
    size = (boxes[..., 3:6].clamp(min=SMALLEST_SIZE) / anchors[..., 3:6]).log()
    heading = _heading_code(boxes, sincos) - _heading_code(anchors, sincos)
    return torch.cat([centre, size, heading, boxes[..., 7:]], dim=-1)


def decode_boxes(codes: Tensor, anchors: Tensor, sincos: bool = False) -> Tensor:
    centre = codes[..., :3] * _scale(anchors[..., 3:6]) + anchors[..., :3]
    size = codes[..., 3:6].exp() * anchors[..., 3:6]
    heading = codes[..., 6 : 7 + sincos] + _heading_code(anchors, sincos)
    heading = heading[..., 1:].atan2(heading[..., :1]) if sincos else heading
    return torch.cat([centre, size, heading, codes[..., 7 + sincos :]], dim=-1)


def _heading_code(boxes: Tensor, sincos: bool) -> Tensor:
    heading = boxes[..., 6:7]
    return torch.cat([heading.cos(), heading.sin()], dim=-1) if sincos else heading


def direction_bin(heading: Tensor, offset: float, bins: int) -> Tensor:
    """Which of `bins` equal sectors, counted from `offset`, holds the heading."""
    sector = wrap_angle(heading - offset, 0.0) / (2 * math.pi / bins)
    return sector.nan_to_num(0).floor().clamp(0, bins - 1).long()  # NaN would pass through clamp


def turn_into_bin(heading: Tensor, chosen: Tensor, offset: float, limit_offset: float, bins: int) -> Tensor:
    """Turn the heading by whole sectors until it lies in the `chosen` one."""
    period = 2 * math.pi / bins
    return wrap_angle(heading - offset, limit_offset, period) + offset + period * chosen
