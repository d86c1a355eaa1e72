"""Objects as points on a bird's-eye map: their heatmaps and box codes, for all frames at once, with no host read.

A box code has 8 or 10 values: the centre's x and y in cells from an origin, z in metres, the logarithms of the three
sizes, the heading's cosine and sine, and optionally the velocity along x and y.
"""

from typing import NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from pcdet.config.settings import Settings
from pcdet.errors import ConfigError
from pcdet.models.layout import Layout
from pcdet.ops.transfers import constant

Bounds = tuple[float, float, float, float, float, float]  # the lowest x, y and z, then the highest


class HeatmapSettings(Settings):
    """How an object is drawn into the target heatmap: as a Gaussian whose radius grows with the object."""

    feature_map_stride: PositiveInt | None = None
    """The voxels in a cell of the map, along x and y. It is worked out if absent, and checked if present."""
    gaussian_overlap: float = Field(default=0.1, gt=0, lt=1)
    """The IoU that a box should keep with the object when it is shifted by the radius. Less gives wider Gaussians."""
    min_radius: NonNegativeInt = 2
    """The least radius of a Gaussian, in cells."""

    def check_stride(self, layout: Layout) -> None:
        """Refuse a stated stride that is not the map's."""
        if self.feature_map_stride not in (None, layout.stride):
            stated = f"MODEL.DENSE_HEAD has FEATURE_MAP_STRIDE {self.feature_map_stride}"
            problem = f"{stated}, but the network's output has stride {layout.stride}"
            raise ConfigError(problem, fix=f"set it to {layout.stride}, or remove it")


class Centers(NamedTuple):
    """The M rows of `gt_boxes`, as points on the map.

    Attributes:
        used: `[B, M]` bool. It is false for padding and for broken labels, whose other values are finite stand-ins.
        classes: `[B, M]` int64, counted from 0.
        positions: `[B, M, 2]`: x and y in cells, clamped into the map.
        radii: `[B, M]`: the Gaussians' radii, in whole cells.
        shapes: `[B, M, 6 or 8]`: the box code after its x and y.
        boxes: `[B, M, 7 or 9]`: the labelled boxes, in metres and radians.
    """

    used: Tensor
    classes: Tensor
    positions: Tensor
    radii: Tensor
    shapes: Tensor
    boxes: Tensor

    @property
    def cells(self) -> Tensor:
        """`[B, M, 2]` int64: the x and y of the cell that holds each centre."""
        return self.positions.long()

    @property
    def variances(self) -> Tensor:
        """`[B, M]` square cells: a Gaussian's diameter spans six standard deviations."""
        return ((2 * self.radii + 1) / 6) ** 2

    def codes(self, origins: Tensor) -> Tensor:
        """The box codes `[B, M, 8 or 10]`, with the position counted from `origins: [B, M, 2]`."""
        return torch.cat([self.positions - origins, self.shapes], dim=-1)

    def take(self, rows: Tensor) -> "Centers":
        """The objects at `rows: [B, N]` of each frame."""
        frames = torch.arange(len(rows), device=rows.device)[:, None]
        return Centers(*(values[frames, rows] for values in self))

    def peaks(self) -> Tensor:
        """`[B, M]` bool: the first object of each class in each cell. These count the heatmap's ones."""
        places = torch.cat([self.cells, self.classes[..., None]], dim=-1)
        shares_place = (places[:, :, None] == places[:, None]).all(-1) & self.used[:, None]
        follows_another = shares_place.tril(-1).any(-1)
        return self.used & ~follows_another

    def heatmap(self, classes: int, height: int, width: int) -> Tensor:
        """`[B, classes, height, width]`: the maximum of the objects' Gaussians, each cut off at its radius."""
        # A 2D Gaussian is the outer product of two 1D ones.
        along_y = self._gaussians_along(1, height) * self.used[..., None]
        along_x = self._gaussians_along(0, width)
        gaussians = along_y[..., None] * along_x[:, :, None]

        heatmap = gaussians.new_zeros(len(gaussians), classes, height, width)
        channels = self.classes[..., None, None].expand_as(gaussians)
        return heatmap.scatter_reduce_(1, channels, gaussians, "amax")

    def _gaussians_along(self, axis: int, size: int) -> Tensor:
        """`[B, M, size]`: each object's Gaussian along x or y."""
        distance = torch.arange(size, device=self.radii.device) - self.cells[..., axis, None]
        gaussians = (-(distance**2) / (2 * self.variances[..., None])).exp()
        return gaussians * (distance.abs() <= self.radii[..., None])


def find_centers(gt_boxes: Tensor, settings: HeatmapSettings, layout: Layout) -> Centers:
    """Place the labels on the map.

    Args:
        gt_boxes: `[B, M, 8 or 10]`: a box, then its class counted from 1. Rows of zeros are padding.
        settings: How wide the Gaussians are.
        layout: The map that the head reads.

    Returns:
        One entry for each row of `gt_boxes`.
    """
    has_class = gt_boxes[..., -1] > 0
    has_size = (gt_boxes[..., 3:6] > 0).all(-1)
    used = has_class & has_size & gt_boxes[..., :7].isfinite().all(-1)
    gt_boxes = gt_boxes.where(used[..., None], 1)  # so that no NaN becomes an index
    boxes = gt_boxes[..., :-1]
    grid = layout.grid

    def in_cells(metres: Tensor, axis: int) -> Tensor:
        return metres / grid.voxel_size[axis] / layout.stride

    positions = []
    for axis in (0, 1):
        position = in_cells(boxes[..., axis] - grid.point_range[axis], axis)
        middle_of_last_cell = grid.cells[axis] // layout.stride - 0.5
        positions.append(position.clamp(0, middle_of_last_cell))

    radii = _gaussian_radius(in_cells(boxes[..., 3], 0), in_cells(boxes[..., 4], 1), settings.gaussian_overlap)
    heading = boxes[..., 6:7]
    shapes = [boxes[..., 2:3], boxes[..., 3:6].log(), heading.cos(), heading.sin(), boxes[..., 7:]]
    return Centers(
        used=used,
        classes=gt_boxes[..., -1].long() - 1,
        positions=torch.stack(positions, dim=-1),
        radii=radii.floor().clamp(min=settings.min_radius),
        shapes=torch.cat(shapes, dim=-1),
        boxes=boxes,
    )


def decode_centers(codes: Tensor, origins: Tensor, layout: Layout) -> Tensor:
    """The inverse of `Centers.codes`.

    Args:
        codes: `[..., 8 or 10]`.
        origins: `[..., 2]`: the x and y, in cells, from which each code counts its position.
        layout: The map that the head reads.

    Returns:
        Boxes `[..., 7 or 9]` in the LiDAR frame.
    """
    grid = layout.grid
    positions = origins + codes[..., :2]
    x = positions[..., 0] * layout.stride * grid.voxel_size[0] + grid.point_range[0]
    y = positions[..., 1] * layout.stride * grid.voxel_size[1] + grid.point_range[1]
    centre = torch.stack([x, y, codes[..., 2]], dim=-1)
    size = codes[..., 3:6].exp()
    heading = codes[..., 7:8].atan2(codes[..., 6:7])
    return torch.cat([centre, size, heading, codes[..., 8:]], dim=-1)


def centred_within(boxes: Tensor, bounds: Bounds | None) -> Tensor:
    """Whether the centre of each of `boxes: [..., 7 or 9]` lies within `bounds`. None stands for all of space."""
    if bounds is None:
        bounds = (-torch.inf, -torch.inf, -torch.inf, torch.inf, torch.inf, torch.inf)
    low, high = constant(bounds, like=boxes).view(2, 3)
    return ((boxes[..., :3] >= low) & (boxes[..., :3] <= high)).all(-1)


def _gaussian_radius(length: Tensor, width: Tensor, overlap: float) -> Tensor:
    """How far a box's corners may move before its IoU with the object falls to `overlap`.

    These are CornerNet's three cases, with the roots that its code takes and that trained models expect.
    """
    sides = length + width
    area = length * width
    shifted = (sides + (sides**2 - 4 * area * (1 - overlap) / (1 + overlap)).sqrt()) / 2
    shrunk = sides + (sides**2 - 4 * area * (1 - overlap)).sqrt()
    grown = ((overlap * sides) ** 2 + 4 * overlap * (1 - overlap) * area).sqrt() - overlap * sides
    return shifted.minimum(shrunk).minimum(grown)
