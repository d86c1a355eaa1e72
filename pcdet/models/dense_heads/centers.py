"""Targets of a centre head, for all frames and boxes at once and with no host read."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from pcdet.config.settings import Settings
from pcdet.models.component import Layout


class CenterAssigner(Settings):
    feature_map_stride: PositiveInt | None = None  # worked out if absent, and checked if present
    num_max_objs: PositiveInt = 500  # for each head and frame
    gaussian_overlap: float = Field(default=0.1, gt=0, lt=1)
    min_radius: NonNegativeInt = 2


class Centers(NamedTuple):
    """The M rows of `gt_boxes`, as one head sees them."""

    used: Tensor  # [B, M] bool
    classes: Tensor  # [B, M] int64: within the head, from 0
    cells: Tensor  # [B, M, 2] int64: x, y
    radii: Tensor  # [B, M] in cells
    codes: Tensor  # [B, M, 8 or 10]: offset in the cell, z, log sizes, cos, sin, velocity

    def counts(self) -> tuple[Tensor, Tensor]:
        """The peaks of the heatmap, and the objects. Two objects of a class can share a peak."""
        places = torch.cat([self.cells, self.classes[..., None]], dim=-1)
        repeats = ((places[:, :, None] == places[:, None]).all(-1) & self.used[:, None]).tril(-1).any(-1)
        return (self.used & ~repeats).sum(), self.used.sum()

    def heatmap(self, classes: int, height: int, width: int) -> Tensor:
        """`[B, classes, height, width]`: the maximum of each object's Gaussian, cut off at its radius."""
        sigma = (2 * self.radii[..., None] + 1) / 6

        def along(axis: int, size: int) -> Tensor:
            distance = torch.arange(size, device=sigma.device) - self.cells[..., axis, None]
            return (-(distance**2) / (2 * sigma**2)).exp() * (distance.abs() <= self.radii[..., None])

        gaussians = (along(1, height) * self.used[..., None])[..., None] * along(0, width)[:, :, None]
        heat = gaussians.new_zeros(len(gaussians), classes, height, width)
        return heat.scatter_reduce_(1, self.classes[..., None, None].expand_as(gaussians), gaussians, "amax")


def find_centers(gt_boxes: Tensor, labels: Sequence[int], settings: CenterAssigner, layout: Layout) -> Centers:
    """`gt_boxes: [B, M, 8 or 10]`. `labels` are the head's classes, counted from 1."""
    is_class = torch.stack([gt_boxes[..., -1] == label for label in labels], dim=-1)
    own = is_class.any(-1)
    used = own & (own.cumsum(1) <= settings.num_max_objs) & (gt_boxes[..., 3:5] > 0).all(-1)
    used = used & gt_boxes[..., :7].isfinite().all(-1)
    boxes, grid = gt_boxes[..., :-1].where(used[..., None], 1), layout.grid  # so that no NaN becomes an index

    def in_cells(metres: Tensor, axis: int) -> Tensor:
        return metres / grid.voxel_size[axis] / layout.stride

    limits = [grid.cells[axis] // layout.stride - 0.5 for axis in (0, 1)]
    position = torch.stack([in_cells(boxes[..., a] - grid.point_range[a], a).clamp(0, limits[a]) for a in (0, 1)], -1)
    radii = _radius(in_cells(boxes[..., 3], 0), in_cells(boxes[..., 4], 1), settings.gaussian_overlap)
    heading = boxes[..., 6:7]
    codes = [position.frac(), boxes[..., 2:3], boxes[..., 3:6].log(), heading.cos(), heading.sin(), boxes[..., 7:]]
    return Centers(
        used,
        is_class.int().argmax(-1),
        position.long(),
        radii.floor().clamp(min=settings.min_radius),
        torch.cat(codes, -1),
    )


def _radius(length: Tensor, width: Tensor, overlap: float) -> Tensor:
    """CornerNet's three cases, with the roots that its code takes and that trained models expect."""
    s, p = length + width, length * width
    first = (s + (s**2 - 4 * p * (1 - overlap) / (1 + overlap)).sqrt()) / 2
    second = s + (s**2 - 4 * p * (1 - overlap)).sqrt()
    third = ((overlap * s) ** 2 + 4 * overlap * (1 - overlap) * p).sqrt() - overlap * s
    return first.minimum(second).minimum(third)
