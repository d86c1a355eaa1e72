"""Sampling, neighbour queries and grouping. `pcdet.ops.neighbours` describes their arguments."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks, program
from ops_cuda.tables import lower_bound

Shape = tuple[int, ...]
_POINTS, _QUERIES, _CANDIDATES, _WINDOWS = 2048, 16, 128, 128  # in one step of a program
_ROWS, _CHANNELS = 32, 32


def farthest_points(points: Tensor, starts: Tensor, count: int) -> Tensor:
    rows = starts.new_empty(len(starts) - 1, count, dtype=torch.int32)
    nearest = points.new_full((len(points),), torch.inf)
    _farthest((len(rows),), rows, points.contiguous(), starts.contiguous(), nearest, count, _POINTS, num_warps=8)
    return rows


def ball_query(points: Tensor, starts: Tensor, centres: Tensor, radius: float, slots: int) -> Tensor:
    frames, queries, _ = centres.shape
    rows = starts.new_full((frames, queries, slots), -1, dtype=torch.int32)
    inputs = points.contiguous(), starts.contiguous(), centres.contiguous()
    _balls((blocks(queries, _QUERIES), frames), rows, *inputs, queries, radius**2, slots, _QUERIES, _CANDIDATES)
    return _filled(rows)


def voxel_query(
    keys: Tensor, shape: Shape, points: Tensor, cells: Tensor, centres: Tensor, reach: Shape, radius: float, slots: int
) -> Tensor:
    rows = keys.new_full((len(cells), slots), -1, dtype=torch.int32)
    inputs = (own.contiguous() for own in (keys, points, cells, centres))
    counts = len(keys), len(keys).bit_length(), len(cells), *shape, *reach
    _windows((blocks(len(cells), _WINDOWS),), rows, *inputs, *counts, radius**2, slots, _WINDOWS)
    return _filled(rows)


def _filled(rows: Tensor) -> Tensor:
    return rows.where(rows >= 0, rows[..., :1])


def gather_rows(features: Tensor, rows: Tensor) -> Tensor:
    grouped, channels = features.new_empty(len(rows), features.shape[1]), features.shape[1]
    grid = blocks(len(rows), _ROWS), blocks(channels, _CHANNELS)
    _gather(grid, grouped, features.contiguous(), rows.contiguous(), len(rows), channels, _ROWS, _CHANNELS)
    return grouped


def sum_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    rows, order = rows.long().sort(stable=True)
    starts = torch.searchsorted(rows, torch.arange(count + 1, device=rows.device))
    sums, channels = values.new_empty(count, values.shape[1]), values.shape[1]
    _sum((count, blocks(channels, _CHANNELS)), sums, values.contiguous(), order, starts, channels, _ROWS, _CHANNELS)
    return sums


@triton.jit
def _point(points: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    own = points + row * 3
    return tl.load(own, mask=mask, other=0), tl.load(own + 1, mask=mask, other=0), tl.load(own + 2, mask=mask, other=0)


@triton.jit
def _squared(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    x, y, z = a[0] - b[0], a[1] - b[1], a[2] - b[2]
    return x * x + y * y + z * z


@Kernel
def _farthest(
    rows: tl.tensor, points: tl.tensor, starts: tl.tensor, nearest: tl.tensor, count: tl.int64, BLOCK: tl.constexpr
) -> None:
    """One program for each frame, since each choice depends on those before it."""
    first, end = tl.load(starts + program(0)), tl.load(starts + program(0) + 1)
    chosen, lane = first, tl.arange(0, BLOCK).to(tl.int64)
    for step in range(count):
        tl.store(rows + program(0) * count + step, tl.where(end > first, chosen, -1).to(tl.int32))
        centre = _point(points, chosen, end > first)
        most, where = tl.zeros((BLOCK,), tl.float32) - 1, lane + first
        for start in range(first, end, BLOCK):
            row = lane + start
            distance = _squared(_point(points, row, row < end), centre)
            distance = tl.minimum(distance, tl.load(nearest + row, mask=row < end, other=-1))
            tl.store(nearest + row, distance, mask=row < end)
            most, where = tl.maximum(most, distance), tl.where(distance > most, row, where)
        chosen = tl.min(tl.where(most == tl.max(most), where, end))
        tl.debug_barrier()  # another warp may read these distances in the next round


@Kernel
def _balls(
    rows: tl.tensor, points: tl.tensor, starts: tl.tensor, centres: tl.tensor, queries: tl.int64, limit: float,
    SLOTS: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    query = block(0, QUERIES)[:, None]
    asking, query = query < queries, program(1) * queries + query
    centre, found = _point(centres, query, asking), tl.zeros((QUERIES, 1), tl.int64)
    start, end = tl.load(starts + program(1)), tl.load(starts + program(1) + 1)
    while (start < end) & (tl.min(tl.where(asking, found, SLOTS)) < SLOTS):
        row = (tl.arange(0, BLOCK).to(tl.int64) + start)[None, :]
        hit = asking & (row < end) & (_squared(_point(points, row, row < end), centre) < limit)
        slot = found + tl.cumsum(hit.to(tl.int32), axis=1).to(tl.int64) - 1
        tl.store(rows + query * SLOTS + slot, row.to(tl.int32), mask=hit & (slot < SLOTS))
        found, start = found + tl.sum(hit.to(tl.int32), axis=1)[:, None].to(tl.int64), start + BLOCK


@Kernel
def _windows(
    rows: tl.tensor, keys: tl.tensor, points: tl.tensor, cells: tl.tensor, centres: tl.tensor,
    count: tl.int64, halvings: tl.int64, queries: tl.int64, depth: tl.int64, height: tl.int64, width: tl.int64,
    reach_z: tl.int64, reach_y: tl.int64, reach_x: tl.int64, limit: float, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For each line of the window, a binary search for its first site, then steps along x."""
    query = block(0, BLOCK)
    asking, found = query < queries, tl.zeros_like(query)
    centre, frame = _point(centres, query, asking), tl.load(cells + query * 4, mask=asking, other=0)
    own_z, own_y, x = _point(cells + query + 1, query, asking)  # rows of four
    for line in range((2 * reach_z + 1) * (2 * reach_y + 1)):
        z, y = own_z - reach_z + line // (2 * reach_y + 1), own_y - reach_y + line % (2 * reach_y + 1)
        searching = asking & (found < SLOTS) & (z >= 0) & (z < depth) & (y >= 0) & (y < height)
        base = ((frame * depth + z) * height + y) * width
        cursor = lower_bound(keys, count, halvings, base + tl.maximum(x - reach_x, 0), searching)
        for _ in range(2 * reach_x + 1):
            searching &= cursor < count
            searching &= tl.load(keys + cursor, mask=searching, other=0) <= base + tl.minimum(x + reach_x, width - 1)
            hit = searching & (found < SLOTS) & (_squared(_point(points, cursor, searching), centre) <= limit)
            tl.store(rows + query * SLOTS + found, cursor.to(tl.int32), mask=hit)
            found, cursor = found + hit.to(tl.int64), cursor + 1


@Kernel
def _gather(
    grouped: tl.tensor, features: tl.tensor, rows: tl.tensor, count: tl.int64,
    C: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    entry, channel = block(0, ROWS)[:, None], block(1, CHANNELS)[None, :]
    row = tl.load(rows + entry, mask=entry < count, other=-1).to(tl.int64)
    values = tl.load(features + row * C + channel, mask=(row >= 0) & (channel < C), other=0)
    tl.store(grouped + entry * C + channel, values, mask=(entry < count) & (channel < C))


@Kernel
def _sum(
    sums: tl.tensor, values: tl.tensor, order: tl.tensor, starts: tl.tensor,
    C: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    channel, end = block(1, CHANNELS), tl.load(starts + program(0) + 1)
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(tl.load(starts + program(0)), end, ROWS):
        place = (tl.arange(0, ROWS).to(tl.int64) + start)[:, None]
        entry = tl.load(order + place, mask=place < end, other=0)
        total += tl.load(values + entry * C + channel[None, :], mask=(place < end) & (channel[None, :] < C), other=0)
    tl.store(sums + program(0) * C + channel, tl.sum(total, axis=0), mask=channel < C)
