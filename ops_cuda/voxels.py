"""Hard voxelisation, through a stable sort by cell.

The usual GPU method, a hash table filled with atomics, lets a race decide which points and voxels fit under the caps.
Here they keep the order of the input:

1. `_cell_keys` gives each point the number of its cell, its *key*.
2. A stable sort by key puts each cell's points into one *run*, still in their input order.
3. A running count of the runs' first points, in input order, numbers the voxels.
4. `_fill` copies each run into its voxel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks

_BLOCK = 256  # points for one program


def voxelize(
    points: Tensor, low: Tensor, size: Tensor, cells: tuple[int, ...], max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts a scan's points into V voxels. It takes one host read, for V.

    Reference: `pcdet.ops.reference.voxels.voxelize`.

    Args:
        points: `[N, C]` float32, with x, y and z first, in metres. Those outside the grid, or with a non-finite value
            in any column, are skipped.
        low: `[3]`: the grid's lowest x, y and z, in metres.
        size: `[3]`: a cell's size along x, y and z, in metres.
        cells: The number of cells along x, y and z.
        max_points: A voxel keeps its first so many points.
        max_voxels: The first so many voxels are kept.

    Returns:
        The voxels' points `[V, max_points, C]`, padded with zeros; their cells `[V, 3]` int32, as z, y, x; and how many
        points each has stored, `[V]` int32.
    """
    points = points.contiguous()
    point_count, columns = points.shape
    width, height, depth = cells
    grid = (blocks(point_count, _BLOCK),)

    keys = points.new_empty(point_count, dtype=torch.int64)
    _cell_keys(grid, points, torch.cat([low, size]), keys, point_count, width, height, depth, columns, _BLOCK)
    keys, order = keys.sort(stable=True)

    # Skipped points have the key -1 and come first. With a -1 in front of them, they open no run.
    opens_run = (keys.diff(prepend=keys.new_full((1,), -1)) != 0).long()
    voxel_numbers = _number_voxels(opens_run, order)
    voxel_count = min(max_voxels, int(opens_run.sum()))

    voxels = points.new_zeros(voxel_count, max_points, columns)
    coords = points.new_empty(voxel_count, 3, dtype=torch.int32)
    counts = points.new_empty(voxel_count, dtype=torch.int32)
    inputs = (points, keys, order, opens_run, voxel_numbers)
    outputs = (voxels, coords, counts)
    _fill(grid, *inputs, *outputs, point_count, voxel_count, width, height, max_points, columns, _BLOCK)
    return voxels, coords, counts


def _number_voxels(opens_run: Tensor, order: Tensor) -> Tensor:
    """`[N]`, in input order: for a point that opens a voxel, how many voxels were opened before it."""
    opens_voxel = torch.empty_like(opens_run).scatter_(0, order, opens_run)  # undoes the sort
    return opens_voxel.cumsum(0) - 1


@Kernel
def _cell_keys(
    points: tl.tensor,  # [point_count, COLUMNS]
    geometry: tl.tensor,  # [6]: the grid's low corner, then a cell's size
    keys: tl.tensor,  # out: [point_count]
    point_count: tl.int64,
    width: tl.int64,
    height: tl.int64,
    depth: tl.int64,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program finds the keys of `[BLOCK]` points, one to a lane. A point that is skipped gets -1."""
    point = block(0, BLOCK)
    values = points + point * COLUMNS
    is_point = point < point_count
    x = _cell_along_axis(values, is_point, geometry, width, 0)
    y = _cell_along_axis(values, is_point, geometry, height, 1)
    z = _cell_along_axis(values, is_point, geometry, depth, 2)

    is_usable = (x >= 0) & (y >= 0) & (z >= 0)
    for column in range(3, COLUMNS):
        value = tl.load(values + column, mask=is_point, other=0)
        is_usable &= tl.abs(value) < float("inf")  # false for a NaN too
    tl.store(keys + point, tl.where(is_usable, (z * height + y) * width + x, -1), mask=is_point)


@triton.jit
def _cell_along_axis(
    values: tl.tensor, mask: tl.tensor, geometry: tl.tensor, cells: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    """The cells of the points that `values` point at, along one axis, or -1 outside the grid."""
    coordinate = tl.load(values + AXIS, mask=mask, other=0)
    low = tl.load(geometry + AXIS)
    offset = coordinate - low
    size = tl.load(geometry + 3 + AXIS)
    # Triton's plain division is approximate, and would move points that lie on a border.
    cell = tl.floor(tl.div_rn(offset, size))
    return tl.where((cell >= 0) & (cell < cells), cell, -1.0).to(tl.int64)


@Kernel
def _fill(
    points: tl.tensor,  # [point_count, COLUMNS]
    keys: tl.tensor,  # [point_count], sorted
    order: tl.tensor,  # [point_count]: the point that each sorted key belongs to
    opens_run: tl.tensor,  # [point_count]: 1 where a sorted key is the first of its run
    voxel_numbers: tl.tensor,  # [point_count]: by point, the voxel that it opens, if it does
    voxels: tl.tensor,  # out: [voxel_count, MAX_POINTS, COLUMNS], zeros at first
    coords: tl.tensor,  # out: [voxel_count, 3]
    counts: tl.tensor,  # out: [voxel_count]
    point_count: tl.int64,
    voxel_count: tl.int64,
    width: tl.int64,
    height: tl.int64,
    MAX_POINTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes `[BLOCK]` places in the sorted order.

    A lane at the start of a run copies that run, even past the end of the block, and the other lanes idle. So each
    voxel has one writer.
    """
    start = block(0, BLOCK)
    is_first = tl.load(opens_run + start, mask=start < point_count, other=0) != 0
    first_point = tl.load(order + start, mask=is_first, other=0)
    voxel = tl.load(voxel_numbers + first_point, mask=is_first, other=0)
    key = tl.load(keys + start, mask=is_first, other=0)
    has_voxel = is_first & (voxel < voxel_count)

    stored = tl.zeros((BLOCK,), tl.int32)
    for slot in range(MAX_POINTS):
        slot_key = tl.load(keys + start + slot, mask=has_voxel & (start + slot < point_count), other=-1)
        in_run = has_voxel & (slot_key == key)
        point = tl.load(order + start + slot, mask=in_run, other=0)
        for column in range(COLUMNS):
            value = tl.load(points + point * COLUMNS + column, mask=in_run, other=0)
            tl.store(voxels + (voxel * MAX_POINTS + slot) * COLUMNS + column, value, mask=in_run)
        stored += in_run.to(tl.int32)

    tl.store(counts + voxel, stored, mask=has_voxel)
    tl.store(coords + voxel * 3, (key // width // height).to(tl.int32), mask=has_voxel)  # z
    tl.store(coords + voxel * 3 + 1, (key // width % height).to(tl.int32), mask=has_voxel)  # y
    tl.store(coords + voxel * 3 + 2, (key % width).to(tl.int32), mask=has_voxel)  # x
