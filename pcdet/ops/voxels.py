"""Points to voxels."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pcdet.ops.backend import backend_for


@dataclass(frozen=True)
class VoxelGrid:
    """Equal cells over a box of the LiDAR frame, in metres."""

    point_range: tuple[float, ...]  # lowest x, y, z, then highest x, y, z
    voxel_size: tuple[float, ...]  # x, y, z

    @property
    def extent(self) -> tuple[float, ...]:
        return tuple(high - low for low, high in zip(self.point_range[:3], self.point_range[3:], strict=True))

    @property
    def cells(self) -> tuple[int, ...]:
        """The number of cells along x, y and z."""
        return tuple(round(extent / size) for extent, size in zip(self.extent, self.voxel_size, strict=True))


class Voxels(NamedTuple):
    points: Tensor  # [V, max_points, C] float32, padded with zeros
    coords: Tensor  # [V, 3] int32: z, y, x
    counts: Tensor  # [V] int32: points stored, at least 1


def voxelize(points: Tensor, grid: VoxelGrid, max_points: int, max_voxels: int) -> Voxels:
    """Sort `points: [N, C]`, x, y and z first, into voxels that are numbered by first appearance.

    A voxel keeps its first `max_points` points. Once `max_voxels` exist no more are opened, and those go on
    filling. Points outside the grid, or with a non-finite value in any column, are skipped.

    The cell is floor((p - low) / size) in float32, with a true division. Real scans have many points on cell
    borders, so any other arithmetic would feed a trained model different voxels.
    """
    if points.ndim != 2 or points.shape[1] < 3:
        raise ValueError(f"points must have shape [N, 3 or more], not {list(points.shape)}")
    if max_points < 1 or max_voxels < 1:
        raise ValueError(f"max_points and max_voxels must be positive, not {max_points} and {max_voxels}")
    low, size = torch.tensor([grid.point_range[:3], grid.voxel_size], dtype=torch.float32).to(points.device)
    voxelize_points = backend_for(points).voxelize
    return Voxels(*voxelize_points(points.detach().float(), low, size, grid.cells, max_points, max_voxels))
