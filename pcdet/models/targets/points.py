"""Targets for single points: the box that holds each, and that box as a code relative to the point."""

import torch
from torch import Tensor

from pcdet.models.point_rows import PointRows
from pcdet.models.targets.box_coder import SMALLEST_SIZE, offset_unit
from pcdet.ops import points_in_boxes

BOX_MARGIN = 1e-5  # metres by which a box's sides move outwards, as in OpenPCDet's tests for points
CODE_SIZE = 8


def holding_boxes(points: PointRows, boxes: Tensor, is_object: Tensor) -> Tensor:
    """Find the first box of its frame that holds each point.

    Args:
        points: N of them.
        boxes: `[B, M, 7 or more]`, with M at least 1.
        is_object: `[B, M]` bool: the boxes that count.

    Returns:
        `[N]` int64 rows among the M, or -1.
    """
    rows = torch.full_like(points.frames, -1)
    for frame, frame_boxes in enumerate(boxes):
        # Cutting out the frame's points would take a host read, which costs more than testing all of them.
        is_held, first = (points_in_boxes(points.xyz, frame_boxes, BOX_MARGIN) & is_object[frame, :, None]).max(0)
        rows = first.where(is_held & (points.frames == frame), rows)
    return rows


def encode_at_points(boxes: Tensor, xyz: Tensor, mean_sizes: Tensor | None) -> Tensor:
    """Express each box relative to a point (PointRCNN; Shi, Wang and Li, 2019).

    Args:
        boxes: `[N, 7 or more]`.
        xyz: `[N, 3]`, in metres.
        mean_sizes: `[N, 3]`: the usual size of each box's class, which is the unit of its code. None means metres.

    Returns:
        `[N, 8]`: the centre's offset, the logarithms of the sizes, and the heading's cosine and sine.
    """
    offsets = boxes[:, :3] - xyz
    sizes = boxes[:, 3:6].clamp(min=SMALLEST_SIZE)
    if mean_sizes is not None:
        offsets = offsets / offset_unit(mean_sizes)
        sizes = sizes / mean_sizes
    return torch.cat([offsets, sizes.log(), boxes[:, 6:7].cos(), boxes[:, 6:7].sin()], dim=1)


def decode_at_points(codes: Tensor, xyz: Tensor, mean_sizes: Tensor | None) -> Tensor:
    """The inverse of `encode_at_points`: boxes `[N, 7]`."""
    offsets = codes[:, :3]
    sizes = codes[:, 3:6].exp()
    if mean_sizes is not None:
        offsets = offsets * offset_unit(mean_sizes)
        sizes = sizes * mean_sizes
    return torch.cat([xyz + offsets, sizes, codes[:, 7:].atan2(codes[:, 6:7])], dim=1)
