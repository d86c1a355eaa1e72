"""Sampling, neighbour queries and grouping. `pcdet.ops.neighbours` describes their arguments.

The kernels that go over all of a frame's points take them as columns, `[3, P]`, so that their loops vectorise.
"""

import numpy as np
import torch
from torch import Tensor

from pcdet.jit import kernel
from pcdet.ops.cpu.memory import empty_rows, widened
from pcdet.ops.cpu.threads import in_pieces
from pcdet.ops.window import Shape
from pcdet.structures.geometry import Array

_BLOCK = 64  # points whose distances are taken at once, in vectors
_QUERIES = 64  # the fewest that are worth a thread
_GATHERED_ROWS = 4096  # likewise
_REVERSED = np.array([int(f"{row:010b}"[::-1], 2) for row in range(1024)])  # every ten bits, from back to front
_NO_RANK = np.int32(2**31 - 1)


def farthest_points(points: Tensor, starts: Tensor, count: int, lowest_row_wins: bool) -> Tensor:
    """`[B, count]` int32 rows."""
    rows = torch.full((len(starts) - 1, count), -1, dtype=torch.int32)
    _farthest_points(points.T.contiguous().numpy(), starts.contiguous().numpy(), lowest_row_wins, rows.numpy())
    return rows


def ball_query(points: Tensor, starts: Tensor, centres: Tensor, radius: float, slots: int) -> Tensor:
    """`[B, Q, slots]` int32 rows."""
    frames, queries, _ = centres.shape
    rows = torch.full((frames, queries, slots), -1, dtype=torch.int32)
    columns = points.T.contiguous().numpy()
    limit = np.float32(radius**2)
    in_pieces(
        _ball_query, queries, _QUERIES, columns, starts.contiguous().numpy(), centres.numpy(), limit, rows.numpy()
    )
    return rows


def voxel_query(
    keys: Tensor, shape: Shape, points: Tensor, cells: Tensor, centres: Tensor, reach: Shape, radius: float, slots: int
) -> Tensor:
    """`[Q, slots]` int32 rows."""
    rows = torch.full((len(cells), slots), -1, dtype=torch.int32)
    sites = (keys.contiguous().numpy(), np.array(shape), points.numpy())
    queries = (cells.numpy(), centres.numpy(), np.array(reach), np.float32(radius**2))
    in_pieces(_voxel_query, len(cells), _QUERIES, *sites, *queries, rows.numpy())
    return rows


def gather_rows(features: Tensor, rows: Tensor) -> Tensor:
    """`[N, C]` at int32 `[M]` -> `[M, C]`, with zeros for -1."""
    source = widened(features).contiguous()
    grouped = empty_rows(len(rows), source.shape[1], source.dtype)
    in_pieces(_gather_rows, len(rows), _GATHERED_ROWS, source.numpy(), rows.contiguous().numpy(), grouped.numpy())
    return grouped.to(features.dtype)


def sum_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """`[M, C]` -> `[count, C]`, the transpose of `gather_rows`. One thread adds, so the order is fixed."""
    source = widened(values).contiguous()
    sums = source.new_zeros(count, source.shape[1])
    _sum_rows(source.numpy(), rows.contiguous().numpy(), sums.numpy())
    return sums.to(values.dtype)


@kernel
def _squared_length(x: float, y: float, z: float) -> float:
    return x * x + y * y + z * z


@kernel
def _smaller(value: float, current: float) -> float:
    """A NaN never replaces the current value."""
    if value < current:
        return value
    return current


@kernel
def _farthest_points(columns: Array, starts: Array, lowest_row_wins: bool, rows: Array) -> None:
    """Keeps each point's squared distance to the nearest chosen one, and chooses a point with the largest."""
    for frame in range(len(rows)):
        first = starts[frame]
        end = starts[frame + 1]
        if end <= first:
            continue
        xs = columns[0, first:end]
        ys = columns[1, first:end]
        zs = columns[2, first:end]
        nearest = np.full(end - first, np.inf, np.float32)
        nearest_bits = nearest.view(np.int32)  # they order as the distances do, and their maximum vectorises
        # The least rank wins a tie: a row's lowest ten bits in reverse, above its other bits.
        ranks = np.arange(end - first).astype(np.int32)
        if not lowest_row_wins:
            for i in range(len(ranks)):
                ranks[i] = _REVERSED[i & 1023] << 21 | i >> 10
        chosen = 0
        for step in range(rows.shape[1]):
            rows[frame, step] = first + chosen
            x = xs[chosen]
            y = ys[chosen]
            z = zs[chosen]
            for i in range(len(nearest)):
                nearest[i] = _smaller(_squared_length(xs[i] - x, ys[i] - y, zs[i] - z), nearest[i])

            largest = np.int32(0)
            for i in range(len(nearest_bits)):
                largest = max(largest, nearest_bits[i])
            rank = _NO_RANK
            for i in range(len(ranks)):
                is_nearer = np.int32(nearest_bits[i] != largest)
                rank = min(rank, np.int32(ranks[i] | is_nearer * _NO_RANK))
            if lowest_row_wins:
                chosen = int(rank)
            else:
                chosen = (rank & (1 << 21) - 1) << 10 | _REVERSED[rank >> 21]


@kernel
def _ball_query(
    first_query: int, last_query: int, columns: Array, starts: Array, centres: Array, limit: float, rows: Array
) -> None:
    """Most blocks of points have no neighbour, so a vectorised count comes before the loop that lists them."""
    for frame in range(len(centres)):
        for query in range(first_query, last_query):
            x, y, z = centres[frame, query]
            slots = rows[frame, query]
            found = 0
            for start in range(starts[frame], starts[frame + 1], _BLOCK):
                end = min(start + _BLOCK, starts[frame + 1])
                xs = columns[0, start:end]
                ys = columns[1, start:end]
                zs = columns[2, start:end]
                hits = 0
                for i in range(len(xs)):
                    hits += _squared_length(xs[i] - x, ys[i] - y, zs[i] - z) < limit
                if hits:
                    for i in range(len(xs)):
                        if found < len(slots) and _squared_length(xs[i] - x, ys[i] - y, zs[i] - z) < limit:
                            slots[found] = start + i
                            found += 1
                if found == len(slots):
                    break
            slots[found:] = slots[0]


@kernel
def _voxel_query(
    first_query: int,
    last_query: int,
    keys: Array,
    shape: Array,
    points: Array,
    cells: Array,
    centres: Array,
    reach: Array,
    limit: float,
    rows: Array,
) -> None:
    """In each plane of the window, a cursor walks the sorted keys, and jumps over those that lie beside the window."""
    depth, height, width = shape
    for query in range(first_query, last_query):
        frame, cell_z, cell_y, cell_x = cells[query]
        x, y, z = centres[query]
        first_x = max(cell_x - reach[2], 0)
        last_x = min(cell_x + reach[2], width - 1)
        first_y = max(cell_y - reach[1], 0)
        last_y = min(cell_y + reach[1], height - 1)
        if first_x > last_x or first_y > last_y:  # the window is outside the grid
            continue

        slots = rows[query]
        found = 0
        for plane in range(max(cell_z - reach[0], 0), min(cell_z + reach[0] + 1, depth)):
            first_line = (frame * depth + plane) * height
            cursor = np.searchsorted(keys, (first_line + first_y) * width + first_x)
            last_key = (first_line + last_y) * width + last_x
            while found < len(slots) and cursor < len(keys) and keys[cursor] <= last_key:
                line, column = divmod(keys[cursor], width)
                if column < first_x or column > last_x:
                    next_line = line + (column > last_x)
                    cursor += np.searchsorted(keys[cursor : cursor + width], next_line * width + first_x)
                    continue
                if _squared_length(points[cursor, 0] - x, points[cursor, 1] - y, points[cursor, 2] - z) <= limit:
                    slots[found] = cursor
                    found += 1
                cursor += 1
        slots[found:] = slots[0]


@kernel
def _gather_rows(start: int, stop: int, features: Array, rows: Array, grouped: Array) -> None:
    for entry in range(start, stop):
        row = rows[entry]
        for channel in range(features.shape[1]):
            if row >= 0:
                grouped[entry, channel] = features[row, channel]
            else:
                grouped[entry, channel] = 0


@kernel
def _sum_rows(values: Array, rows: Array, sums: Array) -> None:
    for entry, row in enumerate(rows):
        if row >= 0:
            for channel in range(values.shape[1]):
                sums[row, channel] += values[entry, channel]
