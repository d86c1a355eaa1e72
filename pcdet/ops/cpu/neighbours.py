import numpy as np
import torch
from torch import Tensor

from pcdet.ops.cpu.jit import kernel
from pcdet.ops.cpu.memory import empty_rows
from pcdet.ops.cpu.threads import in_pieces
from pcdet.ops.window import Shape
from pcdet.structures.geometry import Array

_BLOCK = 64  # points whose distances are taken at once, in vectors
_QUERIES = 64  # the fewest that are worth a thread


def farthest_points(points: Tensor, starts: Tensor, count: int) -> Tensor:
    rows = torch.full((len(starts) - 1, count), -1, dtype=torch.int32)
    _farthest(points.T.contiguous().numpy(), starts.contiguous().numpy(), rows.numpy())
    return rows


def ball_query(points: Tensor, starts: Tensor, centres: Tensor, radius: float, slots: int) -> Tensor:
    rows = torch.full((*centres.shape[:2], slots), -1, dtype=torch.int32)
    arguments = points.T.contiguous().numpy(), starts.contiguous().numpy(), centres.numpy(), np.float32(radius**2)
    in_pieces(_balls, centres.shape[1], _QUERIES, *arguments, rows.numpy())
    return rows


def voxel_query(
    keys: Tensor, shape: Shape, points: Tensor, cells: Tensor, centres: Tensor, reach: Shape, radius: float, slots: int
) -> Tensor:
    rows = torch.full((len(cells), slots), -1, dtype=torch.int32)
    sites, queries = (keys.contiguous().numpy(), np.array(shape), points.numpy()), (cells.numpy(), centres.numpy())
    in_pieces(_windows, len(cells), _QUERIES, *sites, *queries, np.array(reach), np.float32(radius**2), rows.numpy())
    return rows


def _exact(values: Tensor) -> Tensor:
    return values.detach().to(torch.promote_types(values.dtype, torch.float32)).contiguous()


def gather_rows(features: Tensor, rows: Tensor) -> Tensor:
    grouped = empty_rows(len(rows), features.shape[1], (exact := _exact(features)).dtype)
    in_pieces(_gather, len(rows), 64 * _QUERIES, exact.numpy(), rows.contiguous().numpy(), grouped.numpy())
    return grouped.to(features.dtype)


def sum_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    sums = (exact := _exact(values)).new_zeros(count, values.shape[1])
    _sum(exact.numpy(), rows.contiguous().numpy(), sums.numpy())
    return sums.to(values.dtype)


@kernel
def _squared(x: float, y: float, z: float) -> float:
    return x * x + y * y + z * z


@kernel
def _farthest(points: Array, starts: Array, rows: Array) -> None:
    """`points: [3, P]`."""
    for frame in range(len(rows)):
        first, end = starts[frame], starts[frame + 1]
        x, y, z = points[0, first:end], points[1, first:end], points[2, first:end]
        nearest, chosen = np.full(end - first, np.inf, np.float32), 0
        bits = nearest.view(np.int32)  # they order as the distances do, and their maximum vectorises
        for step in range(rows.shape[1] if end > first else 0):
            rows[frame, step], (a, b, c) = first + chosen, (x[chosen], y[chosen], z[chosen])
            for i in range(len(nearest)):
                distance = _squared(x[i] - a, y[i] - b, z[i] - c)
                nearest[i] = distance if distance < nearest[i] else nearest[i]
            most, chosen = np.int32(0), 0
            for i in range(len(bits)):
                most = max(most, bits[i])
            while bits[chosen] != most:
                chosen += 1


@kernel
def _balls(first: int, last: int, points: Array, starts: Array, centres: Array, limit: float, rows: Array) -> None:
    for frame in range(len(centres)):
        for query in range(first, last):
            (a, b, c), own, found = centres[frame, query], rows[frame, query], 0
            for start in range(starts[frame], starts[frame + 1], _BLOCK):
                end, hits = min(start + _BLOCK, starts[frame + 1]), 0
                x, y, z = points[0, start:end], points[1, start:end], points[2, start:end]
                for i in range(len(x)):
                    hits += _squared(x[i] - a, y[i] - b, z[i] - c) < limit
                for i in range(len(x) if hits else 0):
                    if found < len(own) and _squared(x[i] - a, y[i] - b, z[i] - c) < limit:
                        own[found], found = start + i, found + 1
                if found == len(own):
                    break
            own[found:] = own[0]


@kernel
def _windows(
    start: int, stop: int, keys: Array, shape: Array, points: Array,
    cells: Array, centres: Array, reach: Array, limit: float, rows: Array,
) -> None:  # fmt: skip
    """In each plane of the window, a cursor jumps over the keys that lie beside it."""
    depth, height, width = shape
    for query in range(start, stop):
        (frame, z, y, x), (a, b, c), own, found = cells[query], centres[query], rows[query], 0
        x0 = max(x - reach[2], 0)
        x1 = min(x + reach[2], width - 1)
        y0 = max(y - reach[1], 0)
        y1 = min(y + reach[1], height - 1)
        for plane in range(max(z - reach[0], 0), min(z + reach[0] + 1, depth) if x0 <= x1 and y0 <= y1 else 0):
            base = (frame * depth + plane) * height
            cursor, last = np.searchsorted(keys, (base + y0) * width + x0), (base + y1) * width + x1
            while found < len(own) and cursor < len(keys) and keys[cursor] <= last:
                line, column = divmod(keys[cursor], width)
                if column < x0 or column > x1:
                    cursor += np.searchsorted(keys[cursor : cursor + width], (line + (column > x1)) * width + x0)
                    continue
                if _squared(points[cursor, 0] - a, points[cursor, 1] - b, points[cursor, 2] - c) <= limit:
                    own[found], found = cursor, found + 1
                cursor += 1
        own[found:] = own[0]


@kernel
def _gather(start: int, stop: int, features: Array, rows: Array, grouped: Array) -> None:
    for i in range(start, stop):
        row = rows[i]
        for channel in range(features.shape[1]):
            grouped[i, channel] = features[row, channel] if row >= 0 else 0


@kernel
def _sum(values: Array, rows: Array, sums: Array) -> None:
    for i, row in enumerate(rows):
        for channel in range(values.shape[1] if row >= 0 else 0):
            sums[row, channel] += values[i, channel]
