import numpy as np
import torch
from torch import Tensor

from pcdet.ops.cpu.jit import kernel
from pcdet.structures.geometry import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio spreads neighbouring keys


def voxelize(
    points: Tensor, low: Tensor, size: Tensor, cells: tuple[int, ...], max_points: int, max_voxels: int
) -> tuple[Tensor, ...]:
    capacity = min(max_voxels, len(points))
    bits = max(1, 2 * capacity).bit_length()
    arrays = _voxelize(points.contiguous().numpy(), low.numpy(), size.numpy(), cells, max_points, capacity, bits)
    return tuple(torch.from_numpy(array) for array in arrays)


@kernel
def _voxelize(
    points: Array, low: Array, size: Array, cells: tuple[int, ...], max_points: int, capacity: int, bits: int
) -> tuple[Array, Array, Array]:
    """A hash table of 2^bits slots, at most half full, finds each point's voxel. No array spans the grid."""
    slots = np.full(1 << bits, -1, np.int32)
    keys, coords = np.empty(capacity, np.int64), np.empty((capacity, 3), np.int32)
    voxels, counts = (np.zeros((capacity, max_points, points.shape[1]), np.float32), np.zeros(capacity, np.int32))
    opened = 0
    for i in range(len(points)):
        fx = (points[i, 0] - low[0]) / size[0]
        fy = (points[i, 1] - low[1]) / size[1]
        fz = (points[i, 2] - low[2]) / size[2]
        usable = 0 <= fx < cells[0] and 0 <= fy < cells[1] and 0 <= fz < cells[2]  # false for NaN
        for column in range(3, points.shape[1]):
            usable &= np.isfinite(points[i, column])
        if not usable:
            continue
        x, y, z = int(fx), int(fy), int(fz)
        key = (z * cells[1] + y) * cells[0] + x
        slot = np.int64((np.uint64(key) * _GOLDEN) >> np.uint64(64 - bits))
        while slots[slot] >= 0 and keys[slots[slot]] != key:
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            if opened == capacity:
                continue
            slots[slot], keys[opened] = opened, key
            coords[opened, 0], coords[opened, 1], coords[opened, 2] = z, y, x
            opened += 1
        voxel = slots[slot]
        if counts[voxel] < max_points:
            for column in range(points.shape[1]):
                voxels[voxel, counts[voxel], column] = points[i, column]
            counts[voxel] += 1
    return voxels[:opened], coords[:opened], counts[:opened]
