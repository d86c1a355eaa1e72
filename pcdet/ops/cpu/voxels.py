"""Hard voxelisation in one pass over the points."""

import numpy as np
import torch
from torch import Tensor

from pcdet.jit import kernel
from pcdet.ops.window import Shape
from pcdet.structures.geometry import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio spreads neighbouring keys


def voxelize(
    points: Tensor, low: Tensor, size: Tensor, cells: Shape, max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `Voxels`. The grid has the corner `low`, cells of `size`, and `cells` of them, each by x, y, z."""
    capacity = min(max_voxels, len(points))
    bits = max(1, 2 * capacity).bit_length()
    voxels, coords, counts = _voxelize(
        points.contiguous().numpy(), low.numpy(), size.numpy(), cells, max_points, capacity, bits
    )
    return torch.from_numpy(voxels), torch.from_numpy(coords), torch.from_numpy(counts)


@kernel
def _voxelize(
    points: Array, low: Array, size: Array, cells: Shape, max_points: int, capacity: int, bits: int
) -> tuple[Array, Array, Array]:
    """A hash table of 2^bits slots, at most half full, finds each point's voxel. No array spans the grid."""
    slots = np.full(1 << bits, -1, np.int32)  # the number of a voxel, or -1
    keys = np.empty(capacity, np.int64)
    coords = np.empty((capacity, 3), np.int32)
    voxels = np.zeros((capacity, max_points, points.shape[1]), np.float32)
    counts = np.zeros(capacity, np.int32)
    opened = 0
    for point in range(len(points)):
        # Find the point's cell.
        grid_x = (points[point, 0] - low[0]) / size[0]
        grid_y = (points[point, 1] - low[1]) / size[1]
        grid_z = (points[point, 2] - low[2]) / size[2]
        usable = 0 <= grid_x < cells[0] and 0 <= grid_y < cells[1] and 0 <= grid_z < cells[2]  # false for NaN
        for column in range(3, points.shape[1]):
            usable &= np.isfinite(points[point, column])
        if not usable:
            continue
        x = int(grid_x)
        y = int(grid_y)
        z = int(grid_z)
        key = (z * cells[1] + y) * cells[0] + x

        # Find that cell's voxel, or open one.
        slot = np.int64((np.uint64(key) * _GOLDEN) >> np.uint64(64 - bits))
        while slots[slot] >= 0 and keys[slots[slot]] != key:
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            if opened == capacity:
                continue
            slots[slot] = opened
            keys[opened] = key
            coords[opened, 0] = z
            coords[opened, 1] = y
            coords[opened, 2] = x
            opened += 1

        voxel = slots[slot]
        if counts[voxel] < max_points:
            for column in range(points.shape[1]):
                voxels[voxel, counts[voxel], column] = points[point, column]
            counts[voxel] += 1
    return voxels[:opened], coords[:opened], counts[:opened]
