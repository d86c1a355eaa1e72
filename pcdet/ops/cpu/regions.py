"""Searches in boxes, cubes and lists. `pcdet.ops.regions` describes their arguments.

Most blocks of points hold nothing that a query wants. So a count, which vectorises, comes before the loop that lists.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pcdet.jit import kernel
from pcdet.ops.cpu.threads import in_pieces
from pcdet.ops.window import Shape
from pcdet.structures.geometry import Array

_BLOCK = 64  # points that are tested at once, in vectors
_CACHED_POINTS = 8192  # all queries of a piece visit these before the next, while they are in the cache
_QUERIES = 32  # the fewest that are worth a thread


def box_query(points: Tensor, starts: Tensor, regions: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """`[B, R, slots]` int32 rows and `[B, R]` counts."""
    frames, boxes, _ = regions.shape
    rows = torch.full((frames, boxes, slots), -1, dtype=torch.int32)
    counts = torch.zeros(frames, boxes, dtype=torch.int32)
    scans = (points.T.contiguous().numpy(), starts.contiguous().numpy())
    in_pieces(_box_query, boxes, _QUERIES, *scans, regions.contiguous().numpy(), rows.numpy(), counts.numpy())
    return rows, counts


def first_in_cells(points: Tensor, starts: Tensor, centres: Tensor, reach: float, cells: Shape) -> Tensor:
    """`[B, Q, all cells]` int32 rows."""
    frames, queries, _ = centres.shape
    rows = torch.full((frames, queries, math.prod(cells)), -1, dtype=torch.int32)
    scans = (points.T.contiguous().numpy(), starts.contiguous().numpy())
    cube = (np.float32(reach), np.array(cells), np.float32(2 * reach) / np.array(cells, np.float32))
    in_pieces(_first_in_cells, queries, _QUERIES, *scans, centres.numpy(), *cube, rows.numpy())
    return rows


def three_nearest(points: Tensor, lists: Tensor, queries: Tensor, list_numbers: Tensor) -> Tensor:
    """`[N, 3]` int32 rows."""
    rows = torch.full((len(queries), 3), -1, dtype=torch.int32)
    arrays = (points.numpy(), lists.numpy(), queries.numpy(), list_numbers.numpy(), rows.numpy())
    in_pieces(_three_nearest, len(queries), 8 * _QUERIES, *arrays)
    return rows


@kernel
def _is_in_box(x: float, y: float, z: float, shape: tuple[float, float, float, float, float]) -> bool:
    """For an offset from the box's centre."""
    half_length, half_width, half_height, cos, sin = shape
    return (abs(x * cos + y * sin) <= half_length) & (abs(y * cos - x * sin) <= half_width) & (abs(z) <= half_height)


@kernel
def _box_query(
    first_box: int, last_box: int, columns: Array, starts: Array, regions: Array, rows: Array, counts: Array
) -> None:
    for frame in range(len(regions)):
        for first in range(starts[frame], starts[frame + 1], _CACHED_POINTS):
            last = min(first + _CACHED_POINTS, starts[frame + 1])
            for box in range(first_box, last_box):
                counts[frame, box] = _list_in_box(
                    columns, first, last, regions[frame, box], rows[frame, box], counts[frame, box]
                )


@kernel
def _list_in_box(columns: Array, first: int, last: int, region: Array, slots: Array, found: int) -> int:
    """Goes on with a box's list, of which `found` points are known. Returns the new count."""
    x, y, z = region[0], region[1], region[2]
    shape = (region[3], region[4], region[5], region[6], region[7])
    for start in range(first, last, _BLOCK):
        end = min(start + _BLOCK, last)
        xs = columns[0, start:end]
        ys = columns[1, start:end]
        zs = columns[2, start:end]
        hits = 0
        for i in range(len(xs)):
            hits += _is_in_box(xs[i] - x, ys[i] - y, zs[i] - z, shape)
        if hits:
            slot = found
            for i in range(len(xs)):
                if slot < len(slots) and _is_in_box(xs[i] - x, ys[i] - y, zs[i] - z, shape):
                    slots[slot] = start + i
                    slot += 1
        found += hits
    return found


@kernel
def _is_in_cube(x: float, y: float, z: float, reach: float) -> bool:
    return (abs(x) <= reach) & (abs(y) <= reach) & (abs(z) <= reach)


@kernel
def _first_in_cells(
    first_query: int,
    last_query: int,
    columns: Array,
    starts: Array,
    centres: Array,
    reach: float,
    cells: Array,
    cell_sizes: Array,
    rows: Array,
) -> None:
    for frame in range(len(centres)):
        for query in range(first_query, last_query):
            x, y, z = centres[frame, query]
            firsts = rows[frame, query]
            for start in range(starts[frame], starts[frame + 1], _BLOCK):
                end = min(start + _BLOCK, starts[frame + 1])
                xs = columns[0, start:end]
                ys = columns[1, start:end]
                zs = columns[2, start:end]
                hits = 0
                for i in range(len(xs)):
                    hits += _is_in_cube(xs[i] - x, ys[i] - y, zs[i] - z, reach)
                if not hits:
                    continue
                for i in range(len(xs)):
                    if not _is_in_cube(xs[i] - x, ys[i] - y, zs[i] - z, reach):
                        continue
                    cell_x = int((xs[i] - x + reach) / cell_sizes[0])
                    cell_y = int((ys[i] - y + reach) / cell_sizes[1])
                    cell_z = int((zs[i] - z + reach) / cell_sizes[2])
                    cell = min((cell_x * cells[1] + cell_y) * cells[2] + cell_z, len(firsts) - 1)
                    if firsts[cell] < 0:
                        firsts[cell] = start + i


@kernel
def _squared_length(x: float, y: float, z: float) -> float:
    return x * x + y * y + z * z


@kernel
def _three_nearest(
    first_query: int, last_query: int, points: Array, lists: Array, queries: Array, list_numbers: Array, rows: Array
) -> None:
    """A list's points are copied side by side once, for all the queries in a row that search it."""
    columns = np.empty((3, lists.shape[1]), np.float32)
    nearest = np.empty(3, np.float32)
    number = -1
    length = 0
    for query in range(first_query, last_query):
        if list_numbers[query] != number:
            number = list_numbers[query]
            length = 0
            while length < lists.shape[1] and lists[number, length] >= 0:
                for axis in range(3):
                    columns[axis, length] = points[lists[number, length], axis]
                length += 1

        x, y, z = queries[query]
        nearest[:] = np.inf
        for start in range(0, length, _BLOCK):
            end = min(start + _BLOCK, length)
            xs = columns[0, start:end]
            ys = columns[1, start:end]
            zs = columns[2, start:end]
            limit = nearest[2]
            hits = 0
            for i in range(len(xs)):
                hits += _squared_length(xs[i] - x, ys[i] - y, zs[i] - z) < limit
            if not hits:
                continue
            for i in range(len(xs)):
                distance = _squared_length(xs[i] - x, ys[i] - y, zs[i] - z)
                place = 3
                while place > 0 and distance < nearest[place - 1]:  # the farther ones move back
                    if place < 3:
                        nearest[place] = nearest[place - 1]
                        rows[query, place] = rows[query, place - 1]
                    place -= 1
                if place < 3:
                    nearest[place] = distance
                    rows[query, place] = lists[number, start + i]
