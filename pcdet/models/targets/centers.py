"""Objects as points on a bird's-eye map: their heatmaps and their codes, for all frames at once, with no host read."""

from typing import NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from pcdet.config.settings import Settings
from pcdet.errors import ConfigError
from pcdet.models.component import Layout


class HeatmapSettings(Settings):
    feature_map_stride: PositiveInt | None = None  # worked out if absent, and checked if present
    gaussian_overlap: float = Field(default=0.1, gt=0, lt=1)
    min_radius: NonNegativeInt = 2

    def check_stride(self, layout: Layout) -> None:
        if self.feature_map_stride not in (None, layout.stride):
            stated = f"MODEL.DENSE_HEAD has FEATURE_MAP_STRIDE {self.feature_map_stride}"
            problem = f"{stated}, but the network's output has stride {layout.stride}"
            raise ConfigError(problem, fix=f"set it to {layout.stride}, or remove it")


class Centers(NamedTuple):
    """The M rows of `gt_boxes`."""

    used: Tensor  # [B, M] bool
    classes: Tensor  # [B, M] int64, from 0
    positions: Tensor  # [B, M, 2]: x and y in cells, within the map
    radii: Tensor  # [B, M] in cells
    shapes: Tensor  # [B, M, 6 or 8]: z, log sizes, cos, sin, velocity

    @property
    def cells(self) -> Tensor:
        return self.positions.long()

    @property
    def variances(self) -> Tensor:
        return ((2 * self.radii + 1) / 6) ** 2

    def codes(self, origins: Tensor) -> Tensor:
        """`[B, M, 8 or 10]`, with the position counted from `origins: [B, M, 2]`."""
        return torch.cat([self.positions - origins, self.shapes], dim=-1)

    def peaks(self) -> Tensor:
        """`[B, M]` bool: the first object of each class in each cell."""
        places = torch.cat([self.cells, self.classes[..., None]], dim=-1)
        return self.used & ~((places[:, :, None] == places[:, None]).all(-1) & self.used[:, None]).tril(-1).any(-1)

    def heatmap(self, classes: int, height: int, width: int) -> Tensor:
        """`[B, classes, height, width]`: the maximum of each object's Gaussian, cut off at its radius."""

        def along(axis: int, size: int) -> Tensor:
            distance = torch.arange(size, device=self.radii.device) - self.cells[..., axis, None]
            return (-(distance**2) / (2 * self.variances[..., None])).exp() * (distance.abs() <= self.radii[..., None])

        gaussians = (along(1, height) * self.used[..., None])[..., None] * along(0, width)[:, :, None]
        heat = gaussians.new_zeros(len(gaussians), classes, height, width)
        return heat.scatter_reduce_(1, self.classes[..., None, None].expand_as(gaussians), gaussians, "amax")


def find_centers(gt_boxes: Tensor, settings: HeatmapSettings, layout: Layout) -> Centers:
    """`gt_boxes: [B, M, 8 or 10]`."""
    used = (gt_boxes[..., -1] > 0) & (gt_boxes[..., 3:6] > 0).all(-1) & gt_boxes[..., :7].isfinite().all(-1)
    boxes, grid = gt_boxes.where(used[..., None], 1), layout.grid  # so that no NaN becomes an index

    def in_cells(metres: Tensor, axis: int) -> Tensor:
        return metres / grid.voxel_size[axis] / layout.stride

    limits = [grid.cells[axis] // layout.stride - 0.5 for axis in (0, 1)]
    positions = [in_cells(boxes[..., axis] - grid.point_range[axis], axis).clamp(0, limits[axis]) for axis in (0, 1)]
    radii = _radius(in_cells(boxes[..., 3], 0), in_cells(boxes[..., 4], 1), settings.gaussian_overlap)
    heading = boxes[..., 6:7]
    return Centers(
        used,
        classes=boxes[..., -1].long() - 1,
        positions=torch.stack(positions, -1),
        radii=radii.floor().clamp(min=settings.min_radius),
        shapes=torch.cat([boxes[..., 2:3], boxes[..., 3:6].log(), heading.cos(), heading.sin(), boxes[..., 7:-1]], -1),
    )


def decode_centers(codes: Tensor, origins: Tensor, layout: Layout) -> Tensor:
    """The inverse of `Centers.codes`: boxes `[..., 7 or 9]`."""
    grid, positions = layout.grid, origins + codes[..., :2]
    x, y = (positions[..., axis] * layout.stride * grid.voxel_size[axis] + grid.point_range[axis] for axis in (0, 1))
    heading = codes[..., 7:8].atan2(codes[..., 6:7])
    return torch.cat([torch.stack([x, y, codes[..., 2]], -1), codes[..., 3:6].exp(), heading, codes[..., 8:]], -1)


def centred_within(boxes: Tensor, bounds: tuple[float, ...] | None) -> Tensor:
    low, high = boxes.new_tensor(bounds or (-torch.inf,) * 3 + (torch.inf,) * 3).view(2, 3)
    return ((boxes[..., :3] >= low) & (boxes[..., :3] <= high)).all(-1)


def _radius(length: Tensor, width: Tensor, overlap: float) -> Tensor:
    """CornerNet's three cases, with the roots that its code takes and that trained models expect."""
    s, p = length + width, length * width
    first = (s + (s**2 - 4 * p * (1 - overlap) / (1 + overlap)).sqrt()) / 2
    second = s + (s**2 - 4 * p * (1 - overlap)).sqrt()
    third = ((overlap * s) ** 2 + 4 * overlap * (1 - overlap) * p).sqrt() - overlap * s
    return first.minimum(second).minimum(third)
