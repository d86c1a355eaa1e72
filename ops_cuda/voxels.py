"""Points to voxels, through a stable sort by cell. Voxels and their points keep the order of the input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks

_BLOCK = 256


def voxelize(
    points: Tensor, low: Tensor, size: Tensor, cells: tuple[int, ...], max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    """One host read, for the number of voxels."""
    points, (count, columns) = points.contiguous(), points.shape
    grid, keys = (blocks(count, _BLOCK),), points.new_empty(count, dtype=torch.int64)
    _cell_keys(grid, points, torch.cat([low, size]), keys, count, *cells, columns, _BLOCK)
    keys, order = keys.sort(stable=True)
    opens = (keys.diff(prepend=keys.new_full((1,), -1)) != 0).long()  # never where the key is -1
    numbers = torch.empty_like(opens).scatter_(0, order, opens).cumsum(0) - 1
    total = min(max_voxels, int(opens.sum()))

    voxels = points.new_zeros(total, max_points, columns)
    coords, counts = points.new_empty(total, 3, dtype=torch.int32), points.new_empty(total, dtype=torch.int32)
    inputs, outputs = (points, keys, order, opens, numbers), (voxels, coords, counts)
    _fill(grid, *inputs, *outputs, count, total, cells[0], cells[1], max_points, columns, _BLOCK)
    return voxels, coords, counts


@triton.jit
def _cell(row: tl.tensor, mask: tl.tensor, grid: tl.tensor, cells: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Along one axis, or -1. Triton's plain division is approximate, and would move points on a border."""
    offset = tl.load(row + AXIS, mask=mask, other=0) - tl.load(grid + AXIS)
    position = tl.floor(tl.div_rn(offset, tl.load(grid + 3 + AXIS)))
    return tl.where((position >= 0) & (position < cells), position, -1.0).to(tl.int64)


@Kernel
def _cell_keys(
    points: tl.tensor, grid: tl.tensor, keys: tl.tensor, count: tl.int64, nx: tl.int64, ny: tl.int64, nz: tl.int64,
    COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`grid` is the low corner, then the voxel size. A point that is skipped gets the key -1."""
    point = block(0, BLOCK)
    row, exists = points + point * COLUMNS, point < count
    x, y, z = _cell(row, exists, grid, nx, 0), _cell(row, exists, grid, ny, 1), _cell(row, exists, grid, nz, 2)
    usable = (x >= 0) & (y >= 0) & (z >= 0)
    for column in range(3, COLUMNS):
        usable &= tl.abs(tl.load(row + column, mask=exists, other=0)) < float("inf")
    tl.store(keys + point, tl.where(usable, (z * ny + y) * nx + x, -1), mask=exists)


@Kernel
def _fill(
    points: tl.tensor, keys: tl.tensor, order: tl.tensor, opens: tl.tensor, numbers: tl.tensor,
    voxels: tl.tensor, coords: tl.tensor, counts: tl.tensor,
    count: tl.int64, total: tl.int64, nx: tl.int64, ny: tl.int64,
    MAX_POINTS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The first point of each cell, in sorted order, copies itself and those that follow it."""
    start = block(0, BLOCK)
    first = tl.load(opens + start, mask=start < count, other=0) != 0
    voxel = tl.load(numbers + tl.load(order + start, mask=first, other=0), mask=first, other=0)
    key, active = tl.load(keys + start, mask=first, other=0), first & (voxel < total)
    stored = tl.zeros((BLOCK,), tl.int32)
    for slot in range(MAX_POINTS):
        same = active & (tl.load(keys + start + slot, mask=active & (start + slot < count), other=-1) == key)
        point = tl.load(order + start + slot, mask=same, other=0)
        for column in range(COLUMNS):
            value = tl.load(points + point * COLUMNS + column, mask=same, other=0)
            tl.store(voxels + (voxel * MAX_POINTS + slot) * COLUMNS + column, value, mask=same)
        stored += same.to(tl.int32)
    tl.store(counts + voxel, stored, mask=active)
    tl.store(coords + voxel * 3, (key // nx // ny).to(tl.int32), mask=active)
    tl.store(coords + voxel * 3 + 1, (key // nx % ny).to(tl.int32), mask=active)
    tl.store(coords + voxel * 3 + 2, (key % nx).to(tl.int32), mask=active)
