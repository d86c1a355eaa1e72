"""Hard voxelisation: points to voxels, with a cap on the points in a voxel and on the voxels in a scan."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pcdet.ops.declaration import Implementation, Operator
from pcdet.ops.probe import Arguments, Probe, ProbeInputs
from pcdet.ops.reference import voxels as reference
from pcdet.ops.transfers import upload
from pcdet.ops.window import Shape


@dataclass(frozen=True)
class VoxelGrid:
    """Equal cells over a box of the LiDAR frame.

    Attributes:
        point_range: The lowest x, y and z, then the highest x, y and z, in metres.
        voxel_size: A cell's size along x, y and z, in metres.
    """

    point_range: tuple[float, ...]
    voxel_size: tuple[float, ...]

    @property
    def extent(self) -> tuple[float, ...]:
        """The grid's size along x, y and z, in metres."""
        return tuple(high - low for low, high in zip(self.point_range[:3], self.point_range[3:], strict=True))

    @property
    def cells(self) -> tuple[int, ...]:
        """The number of cells along x, y and z."""
        return tuple(round(extent / size) for extent, size in zip(self.extent, self.voxel_size, strict=True))


class Voxels(NamedTuple):
    """The V occupied voxels of one scan.

    Attributes:
        points: `[V, max_points, C]` float32: each voxel's points, padded with zeros.
        coords: `[V, 3]` int32: each voxel's cell, as z, y, x.
        counts: `[V]` int32: how many points each has stored, which is at least 1.
    """

    points: Tensor
    coords: Tensor
    counts: Tensor


def voxelize(points: Tensor, grid: VoxelGrid, max_points: int, max_voxels: int) -> Voxels:
    """Sorts a scan's points into voxels, which are numbered in the order of their first points.

    The cell is floor((p - low) / size) in float32, with a true division. Real scans have many points on cell
    borders, so any other arithmetic would feed a trained model different voxels.

    Args:
        points: `[N, C]`, with x, y and z first, in metres. Those outside the grid, or with a non-finite value in any
            column, are skipped.
        grid: The cells.
        max_points: A voxel keeps its first so many points.
        max_voxels: Once so many voxels exist, no more are opened. Those go on filling.

    Returns:
        The voxels, on the device of the points.

    Raises:
        ValueError: if the shape is wrong, or a cap is not positive.
    """
    if points.ndim != 2 or points.shape[1] < 3:
        raise ValueError(f"points must have shape [N, 3 or more], not {list(points.shape)}")
    if max_points < 1 or max_voxels < 1:
        raise ValueError(f"max_points and max_voxels must be positive, not {max_points} and {max_voxels}")
    low, size = upload(torch.tensor([grid.point_range[:3], grid.voxel_size], dtype=torch.float32), points.device)
    return Voxels(*VOXELIZE(points.detach().float(), low, size, grid.cells, max_points, max_voxels))


def _probe_voxelize(inputs: ProbeInputs, columns: int, max_points: int) -> Arguments:
    """Many points lie on cell borders, some are outside, and they reach more cells than the cap allows."""
    points = inputs.integers(-2, 28, inputs.rows, columns) / 100
    low = torch.zeros(3)
    size = torch.tensor([0.05, 0.1, 0.1])
    return points, low, size, (5, 2, 3), max_points, 20


def _fake_voxelize(
    points: Tensor, low: Tensor, size: Tensor, cells: Shape, max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    count = torch.library.get_ctx().new_dynamic_size()
    voxels = points.new_empty(count, max_points, points.shape[1])
    return voxels, points.new_empty(count, 3, dtype=torch.int32), points.new_empty(count, dtype=torch.int32)


VOXELIZE = Operator(
    reference.voxelize,
    {"cpu": Implementation("pcdet.ops.cpu.voxels", self_check=False), "cuda": Implementation("ops_cuda.voxels")},
    Probe(
        _probe_voxelize,
        variant=lambda points, low, size, cells, max_points, max_voxels: (points.shape[1], max_points),
        usual_variants=[(4, 5)],
    ),
    fake=_fake_voxelize,
)
