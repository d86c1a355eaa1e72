"""Neighbour tables by merging sorted keys.

Keys are renumbered in a padded grid, where each tap lies at a fixed distance from its window's first cell and no
window reaches over an edge. So the merge needs no branch that depends on the data.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcdet.ops.cpu.jit import kernel
from pcdet.ops.cpu.threads import in_pieces
from pcdet.ops.reference import tables as reference
from pcdet.ops.window import Shape, Window
from pcdet.structures.geometry import Array

_TILE = 256  # rows of the table that stay in the nearest cache while their taps are filled in
_BEYOND = np.iinfo(np.int64).max  # ends the keys, so that a cursor needs no bounds check
_ONE = np.uint64(1)  # numba tests a signed index for being negative, which a cursor would wait for at every step


def output_keys(keys: Tensor, shape: Shape, window: Window) -> Tensor:
    candidates = _candidates(
        keys.contiguous().numpy(), shape, window.output_shape(shape), tuple(zip(*window, strict=True))
    )
    candidates.sort()
    return torch.from_numpy(_without_repeats(candidates))


def neighbour_table(keys: Tensor, shape: Shape, out_keys: Tensor, out_shape: Shape, window: Window) -> Tensor:
    padded = tuple(size + 2 * padding for size, padding in zip(shape, window.padding, strict=True))
    inputs, outputs = keys.contiguous().numpy(), out_keys.contiguous().numpy()
    frames = 1 + max(
        int(own[-1]) // math.prod(grid) if len(own) else 0 for own, grid in ((inputs, shape), (outputs, out_shape))
    )
    if frames * math.prod(padded) >= _BEYOND:
        return reference.neighbour_table(keys, shape, out_keys, out_shape, window)
    inputs = _renumbered(inputs, shape, (1, 1, 1), window.padding, padded)
    corners = _renumbered(outputs, out_shape, window.stride, (0, 0, 0), padded)
    table = torch.empty(len(outputs), window.taps, dtype=torch.int32)
    in_pieces(_merge, len(table), 4 * _TILE, inputs, corners, padded, window.kernel, window.dilation, table.numpy())
    return table


def transpose_table(table: Tensor, input_rows: int) -> Tensor:
    transposed = table.new_full((input_rows + 1, table.shape[1]), -1)
    _transpose(table.contiguous().numpy(), transposed.numpy())
    return transposed[:input_rows]


@kernel
def _quotient(value: int, divisor: int) -> Any:
    """Of values that are not negative. Many processors take three times as long for 64 bits."""
    if (value | divisor) >> 32:
        return value // divisor
    return np.int64(np.uint32(np.uint32(value) // np.uint32(divisor)))


@kernel
def _decode(key: int, shape: Shape) -> tuple[int, int, int, int]:
    line = _quotient(key, shape[2])
    plane = _quotient(line, shape[1])
    batch = _quotient(plane, shape[0])
    return batch, plane - batch * shape[0], line - plane * shape[1], key - line * shape[2]


@kernel
def _add_readers(position: int, lowest: int, size: int, axis: Shape, found: Array, count: int) -> int:
    """Append the outputs along one axis, from `lowest` up, that read `position`. Returns the new count."""
    taps, stride, padding, dilation = axis
    for tap in range(taps - 1, -1, -1):
        scaled = position + padding - tap * dilation
        found[count] = output = scaled >> 1 if stride == 2 else _quotient(abs(scaled), stride)
        count += (output * stride == scaled) & (output >= lowest) & (output < size)
    return count


@kernel
def _candidates(keys: Array, shape: Shape, out_shape: Shape, axes: tuple[Shape, ...]) -> Array:
    """The output keys that each line of inputs along x reaches, with repeats. `axes` is the window, by z, y and x."""
    zs, ys, xs = (
        np.empty(axes[0][0], np.int64),
        np.empty(axes[1][0], np.int64),
        np.empty(len(keys) * axes[2][0], np.int64),
    )
    found, count, row = np.empty(len(zs) * len(ys) * len(xs), np.int64), 0, 0  # most pages stay untouched
    while row < len(keys):
        batch, z, y, x = _decode(keys[row], shape)
        line, x_count = keys[row] - x, 0
        while row < len(keys) and keys[row] < line + shape[2]:
            lowest = xs[x_count - 1] + 1 if x_count and axes[2][3] == 1 else 0  # without dilation, they only rise
            x_count, row = _add_readers(keys[row] - line, lowest, out_shape[2], axes[2], xs, x_count), row + 1
        y_count = _add_readers(y, 0, out_shape[1], axes[1], ys, 0)
        for i in range(_add_readers(z, 0, out_shape[0], axes[0], zs, 0)):
            for j in range(y_count):
                out_line = ((batch * out_shape[0] + zs[i]) * out_shape[1] + ys[j]) * out_shape[2]
                for k in range(x_count):
                    found[count + k] = out_line + xs[k]
                count += x_count
    return found[:count]


@kernel
def _without_repeats(keys: Array) -> Array:
    count = min(1, len(keys))
    for i in range(1, len(keys)):
        keys[count] = keys[i]
        count += keys[i] != keys[count - 1]
    return keys[:count].copy()


@kernel
def _renumbered(keys: Array, shape: Shape, scale: Shape, shift: Shape, new_shape: Shape) -> Array:
    """The keys of position * scale + shift, and then `_BEYOND`."""
    result = np.full(len(keys) + 1, _BEYOND)
    for row, key in enumerate(keys):
        batch, z, y, x = _decode(key, shape)
        line = (batch * new_shape[0] + z * scale[0] + shift[0]) * new_shape[1] + y * scale[1] + shift[1]
        result[row] = line * new_shape[2] + x * scale[2] + shift[2]
    return result


@kernel
def _merge(
    start: int, stop: int, keys: Array, corners: Array, shape: Shape, taps: Shape, dilation: Shape, table: Array
) -> None:
    firsts = np.empty(_TILE, np.uint64)
    for tile in range(start, stop, _TILE):
        own, rows = corners[tile : min(tile + _TILE, stop)], table[tile:]
        for line in range(taps[0] * taps[1]):
            distance = (line // taps[1] * dilation[0] * shape[1] + line % taps[1] * dilation[1]) * shape[2]
            cursor, row = np.uint64(np.searchsorted(keys, own[0] + distance)), np.uint64(0)
            while row < np.uint64(len(own)):
                firsts[row] = cursor
                behind = np.uint64(keys[cursor] < own[row] + distance)
                cursor, row = cursor + behind, row + _ONE - behind
            for i in range(len(own)):
                cursor, wanted = firsts[i], own[i] + distance
                for tap in range(line * taps[2], (line + 1) * taps[2]):
                    found = keys[cursor] == wanted
                    rows[i, np.uint64(tap)] = np.int32(cursor) | np.int32(found - 1)
                    cursor, wanted = cursor + np.uint64(found), wanted + dilation[2]
                    while dilation[2] > 1 and keys[cursor] < wanted:
                        cursor += _ONE


@kernel
def _transpose(table: Array, transposed: Array) -> None:
    for row in range(table.shape[0]):
        for tap in range(table.shape[1]):
            transposed[table[row, tap], tap] = row  # -1 lands in a spare last row, which saves a branch
