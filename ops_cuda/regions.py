"""Which points lie in a box or in the cells of a cube, and which are nearest.

The points `[P, 3]` of a whole batch lie frame after frame, and `starts: [B + 1]` gives each frame's first row. Each
kernel holds a few queries in the rows of a tile, and slides its columns over the points. Multiplications are not fused
with additions, so that distances round as in the reference, and mathematical ties fall the same way.
"""

import math

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks, program
from ops_cuda.neighbours import load_points, squared_distance
from ops_cuda.tables import Shape

# The queries and the points in each kernel's tile.
_BOX_TILE = (4, 256)
_CUBE_TILE = (16, 64)
_NEAREST_TILE = (32, 32)
_NO_KEY = tl.constexpr(2**63 - 1)
_INFINITY_BITS = tl.constexpr(0x7F800000)


def box_query(points: Tensor, starts: Tensor, regions: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """Lists the first points of its own frame in each box, and counts all of them.

    Reference: `pcdet.ops.reference.regions.box_query`.

    Args:
        points: `[P, 3]` float32 in metres, frame after frame.
        starts: `[B + 1]` int64: each frame's first row, and then P.
        regions: `[B, R, 8]` float32: a box's centre and half sizes in metres, and its heading's cosine and sine.
        slots: The most points to list for a box.

    Returns:
        `[B, R, slots]` int32 rows and then -1, and `[B, R]` int32 counts.
    """
    frames, boxes, _ = regions.shape
    rows = starts.new_full((frames, boxes, slots), -1, dtype=torch.int32)
    counts = rows.new_empty(frames, boxes)
    grid = (blocks(boxes, _BOX_TILE[0]), frames)
    inputs = (points.contiguous(), starts.contiguous(), regions.contiguous())
    _boxes(grid, counts, rows, *inputs, boxes, slots, *_BOX_TILE, enable_fp_fusion=False)
    return rows, counts


def first_in_cells(points: Tensor, starts: Tensor, centres: Tensor, reach: float, cells: Shape) -> Tensor:
    """Cuts a cube around each centre into cells, and finds the first point of its frame in each cell.

    Reference: `pcdet.ops.reference.regions.first_in_cells`.

    Args:
        points: `[P, 3]` float32 in metres, frame after frame.
        starts: `[B + 1]` int64: each frame's first row, and then P.
        centres: `[B, Q, 3]` float32 in metres.
        reach: Half of a cube's side, in metres.
        cells: The cells along x, y and z.

    Returns:
        `[B, Q, all cells]` int32 rows, or -1.
    """
    frames, queries, _ = centres.shape
    rows = starts.new_empty(frames, queries, math.prod(cells), dtype=torch.int32)
    cell_sizes = (np.float32(2 * reach) / np.array(cells, np.float32)).tolist()
    grid = (blocks(queries, _CUBE_TILE[0]), frames)
    inputs = (points.contiguous(), starts.contiguous(), centres.contiguous())
    padded_cells = 1 << (math.prod(cells) - 1).bit_length()
    _cubes(grid, rows, *inputs, queries, reach, *cell_sizes, *cells, padded_cells, *_CUBE_TILE)
    return rows


def three_nearest(points: Tensor, lists: Tensor, queries: Tensor, list_numbers: Tensor) -> Tensor:
    """Finds the three points that are nearest to each query, among those of a list.

    Reference: `pcdet.ops.reference.regions.three_nearest`.

    Args:
        points: `[P, 3]` float32 in metres.
        lists: `[G, S]` int32 rows of `points`. Each list ascends, and may end in -1s.
        queries: `[N, 3]` float32 in metres.
        list_numbers: `[N]` int64: the list that each query searches.

    Returns:
        `[N, 3]` int32 rows, nearest first, with -1 where a list has fewer than three.
    """
    count = len(queries)
    rows = lists.new_empty(count, 3)
    grid = (blocks(count, _NEAREST_TILE[0]),)
    inputs = (points.contiguous(), lists.contiguous(), queries.contiguous(), list_numbers.contiguous())
    _nearest(grid, rows, *inputs, count, lists.shape[1], *_NEAREST_TILE, enable_fp_fusion=False)
    return rows


@Kernel
def _boxes(
    counts: tl.tensor,  # out: [frames, boxes]
    rows: tl.tensor,  # out: [frames, boxes, slots], -1 at first
    points: tl.tensor,  # [P, 3]
    starts: tl.tensor,  # [frames + 1]
    regions: tl.tensor,  # [frames, boxes, 8]
    boxes: tl.int64,
    slots: tl.int64,
    BOXES: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    """One program serves `BOXES` boxes of one frame. A running count of the hits gives each its slot."""
    box_in_frame = block(0, BOXES)[:, None]
    is_box = box_in_frame < boxes
    frame = program(1)
    box = frame * boxes + box_in_frame
    region = regions + box * 8
    centre = load_points(region, 0, is_box)
    half_length, half_width, half_height = load_points(region, 1, is_box)
    cos = tl.load(region + 6, mask=is_box, other=0)
    sin = tl.load(region + 7, mask=is_box, other=0)

    found = tl.zeros((BOXES, 1), tl.int32)
    end = tl.load(starts + frame + 1)
    for start in range(tl.load(starts + frame), end, POINTS):
        row = (tl.arange(0, POINTS).to(tl.int64) + start)[None, :]
        point = load_points(points, row, row < end)
        x = point[0] - centre[0]
        y = point[1] - centre[1]
        in_footprint = (tl.abs(x * cos + y * sin) <= half_length) & (tl.abs(y * cos - x * sin) <= half_width)
        is_hit = is_box & (row < end) & in_footprint & (tl.abs(point[2] - centre[2]) <= half_height)

        hits = is_hit.to(tl.int32)
        slot = found + tl.cumsum(hits, axis=1) - 1
        tl.store(rows + (box * slots + slot), row.to(tl.int32), mask=is_hit & (slot < slots))
        found += tl.sum(hits, axis=1)[:, None]
    tl.store(counts + box, found, mask=is_box)


@Kernel
def _cubes(
    rows: tl.tensor,  # out: [frames, queries, all cells]
    points: tl.tensor,  # [P, 3]
    starts: tl.tensor,  # [frames + 1]
    centres: tl.tensor,  # [frames, queries, 3]
    queries: tl.int64,
    reach: float,
    size_x: float,
    size_y: float,
    size_z: float,
    cells_x: tl.int64,
    cells_y: tl.int64,
    cells_z: tl.int64,
    CELLS: tl.constexpr,  # all cells, rounded up to a power of two
    QUERIES: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    """One program serves `QUERIES` centres of one frame, and keeps their cells in a tile `[QUERIES, CELLS]`.

    A key has a point's row above its cell. In a round, each centre's least key fills its cell if that is still empty,
    and all the hits in that cell are done with.
    """
    query_in_frame = block(0, QUERIES)[:, None]
    is_query = query_in_frame < queries
    frame = program(1)
    query = frame * queries + query_in_frame
    centre = load_points(centres, query, is_query)
    cell_count = cells_x * cells_y * cells_z
    every_cell = tl.arange(0, CELLS).to(tl.int64)[None, :]
    firsts = tl.full((QUERIES, CELLS), -1, tl.int32)

    end = tl.load(starts + frame + 1)
    for start in range(tl.load(starts + frame), end, POINTS):
        row = (tl.arange(0, POINTS).to(tl.int64) + start)[None, :]
        point = load_points(points, row, row < end)
        x = point[0] - centre[0]
        y = point[1] - centre[1]
        z = point[2] - centre[2]
        is_hit = is_query & (row < end) & (tl.abs(x) <= reach) & (tl.abs(y) <= reach) & (tl.abs(z) <= reach)
        if tl.max(is_hit.to(tl.int32)) > 0:  # the divisions are slow, and most tiles have no hit
            cell_x = tl.div_rn(tl.where(is_hit, x + reach, 0.0), size_x).to(tl.int64)
            cell_y = tl.div_rn(tl.where(is_hit, y + reach, 0.0), size_y).to(tl.int64)
            cell_z = tl.div_rn(tl.where(is_hit, z + reach, 0.0), size_z).to(tl.int64)
            cell = tl.minimum((cell_x * cells_y + cell_y) * cells_z + cell_z, cell_count - 1)
            keys = tl.where(is_hit, (row << 32) | cell, _NO_KEY)
            while tl.min(keys) < _NO_KEY:
                least = tl.min(keys, axis=1)[:, None]
                filled = least & 0xFFFFFFFF  # that of `_NO_KEY` is no cell
                firsts = tl.where((every_cell == filled) & (firsts < 0), (least >> 32).to(tl.int32), firsts)
                keys = tl.where(cell == filled, _NO_KEY, keys)
    tl.store(rows + query * cell_count + every_cell, firsts, mask=is_query & (every_cell < cell_count))


@Kernel
def _nearest(
    rows: tl.tensor,  # out: [count, 3]
    points: tl.tensor,  # [P, 3]
    lists: tl.tensor,  # [G, length]
    queries: tl.tensor,  # [count, 3]
    list_numbers: tl.tensor,  # [count]
    count: tl.int64,
    length: tl.int64,
    QUERIES: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    """One program serves `QUERIES` queries, and stops where all of their lists have ended.

    A key has a squared distance's bits above a row. So the three least keys are the nearest points, ties included.
    """
    query = block(0, QUERIES)[:, None]
    is_query = query < count
    position = load_points(queries, query, is_query)
    own_list = lists + tl.load(list_numbers + query, mask=is_query, other=0) * length

    first = tl.full((QUERIES, 1), _NO_KEY, tl.int64)
    second = first
    third = first
    place = tl.arange(0, POINTS).to(tl.int64)[None, :]
    row = tl.load(own_list + place, mask=is_query & (place < length), other=-1).to(tl.int64)
    while tl.max(row) >= 0:
        bits = squared_distance(load_points(points, row, row >= 0), position).to(tl.int32, bitcast=True)
        is_found = (row >= 0) & (bits >= 0) & (bits < _INFINITY_BITS)
        keys = tl.where(is_found, (bits.to(tl.int64) << 32) | row, _NO_KEY)
        for _ in tl.static_range(3):
            least = tl.min(keys, axis=1)[:, None]
            keys = tl.where(keys == least, _NO_KEY, keys)
            third = tl.minimum(third, tl.maximum(second, least))
            second = tl.minimum(second, tl.maximum(first, least))
            first = tl.minimum(first, least)
        place += POINTS
        row = tl.load(own_list + place, mask=is_query & (place < length), other=-1).to(tl.int64)

    # The lower half of `_NO_KEY` reads as -1.
    tl.store(rows + query * 3, first.to(tl.int32), mask=is_query)
    tl.store(rows + query * 3 + 1, second.to(tl.int32), mask=is_query)
    tl.store(rows + query * 3 + 2, third.to(tl.int32), mask=is_query)
