"""Neighbour tables by merging sorted keys.

The keys that one tap reads rise with the output's key. So one cursor that only moves forward finds them all, with no
hash table and no search for each.

Keys are first renumbered in a padded grid, where each tap lies at a fixed distance from its window's first cell and no
window reaches over an edge. So the merge needs no branch that depends on the data. Throughout, a *line* is the cells
that differ only in x, and a count that is raised by a condition stands for a branch that would often be mispredicted.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcdet.jit import kernel
from pcdet.ops.cpu.threads import in_pieces
from pcdet.ops.reference import tables as reference
from pcdet.ops.window import Shape, Window
from pcdet.structures.geometry import Array

_TILE = 256  # rows of the table that stay in the nearest cache while their taps are filled in
_SENTINEL = np.iinfo(np.int64).max  # ends the keys, so that a cursor needs no bounds check
_ONE = np.uint64(1)  # numba tests a signed index for being negative, which a cursor would wait for at every step


def output_keys(keys: Tensor, shape: Shape, window: Window) -> Tensor:
    """The sorted keys of the outputs that read any of `keys`."""
    axes = tuple(zip(*window, strict=True))
    candidates = _candidate_keys(keys.contiguous().numpy(), shape, window.output_shape(shape), axes)
    candidates.sort()
    return torch.from_numpy(_without_repeats(candidates))


def neighbour_table(keys: Tensor, shape: Shape, out_keys: Tensor, out_shape: Shape, window: Window) -> Tensor:
    """int32 `[outputs, taps]`: the row among `keys` that each output and tap reads, or -1."""
    inputs = keys.contiguous().numpy()
    outputs = out_keys.contiguous().numpy()
    padded_shape = tuple(size + 2 * padding for size, padding in zip(shape, window.padding, strict=True))
    frames = 1 + max(_last_frame(inputs, shape), _last_frame(outputs, out_shape))
    if frames * math.prod(padded_shape) >= _SENTINEL:  # the padded grid's keys would overflow
        return reference.neighbour_table(keys, shape, out_keys, out_shape, window)

    padded_keys = _renumbered(inputs, shape, (1, 1, 1), window.padding, padded_shape)
    corners = _renumbered(outputs, out_shape, window.stride, (0, 0, 0), padded_shape)  # each window's first cell
    table = torch.empty(len(outputs), window.taps, dtype=torch.int32)
    geometry = (padded_shape, window.kernel, window.dilation)
    in_pieces(_merge, len(table), 4 * _TILE, padded_keys, corners, *geometry, table.numpy())
    return table


def transpose_table(table: Tensor, input_rows: int) -> Tensor:
    """`[output row, tap] -> input row` becomes `[input row, tap] -> output row`."""
    transposed = table.new_full((input_rows + 1, table.shape[1]), -1)
    _transpose(table.contiguous().numpy(), transposed.numpy())
    return transposed[:input_rows]


def _last_frame(keys: Array, shape: Shape) -> int:
    if len(keys) == 0:
        return 0
    return int(keys[-1]) // math.prod(shape)


@kernel
def _quotient(value: int, divisor: int) -> Any:
    """Of values that are not negative. Many processors take three times as long for 64 bits."""
    if (value | divisor) >> 32:
        return value // divisor
    return np.int64(np.uint32(np.uint32(value) // np.uint32(divisor)))


@kernel
def _decode(key: int, shape: Shape) -> tuple[int, int, int, int]:
    """batch, z, y, x."""
    line = _quotient(key, shape[2])
    plane = _quotient(line, shape[1])
    batch = _quotient(plane, shape[0])
    return batch, plane - batch * shape[0], line - plane * shape[1], key - line * shape[2]


@kernel
def _divide_by_stride(scaled: int, stride: int) -> int:
    """Right only where `scaled` is a multiple of the stride and not negative, which the caller tests."""
    if stride == 2:
        return scaled >> 1
    return _quotient(abs(scaled), stride)


@kernel
def _add_readers(position: int, lowest: int, size: int, axis: Shape, found: Array, count: int) -> int:
    """Appends the outputs along one axis, from `lowest` up, that read `position`. Returns the new count."""
    taps, stride, padding, dilation = axis
    for tap in range(taps - 1, -1, -1):
        scaled = position + padding - tap * dilation
        output = _divide_by_stride(scaled, stride)
        found[count] = output
        count += (output * stride == scaled) & (output >= lowest) & (output < size)
    return count


@kernel
def _candidate_keys(keys: Array, shape: Shape, out_shape: Shape, axes: tuple[Shape, ...]) -> Array:
    """The output keys that each line of inputs reaches: every combination of the z, y and x that read it.

    Neighbouring lines give repeats. `axes` has the kernel, stride, padding and dilation for each of z, y and x.
    """
    z_axis, y_axis, x_axis = axes
    zs = np.empty(z_axis[0], np.int64)
    ys = np.empty(y_axis[0], np.int64)
    xs = np.empty(len(keys) * x_axis[0], np.int64)
    found = np.empty(len(zs) * len(ys) * len(xs), np.int64)  # most pages stay untouched
    count = 0
    row = 0
    while row < len(keys):
        batch, z, y, x = _decode(keys[row], shape)
        line_start = keys[row] - x
        x_count = 0
        while row < len(keys) and keys[row] < line_start + shape[2]:
            lowest = 0
            if x_count and x_axis[3] == 1:  # without dilation the readers only rise, so repeats can be left out
                lowest = xs[x_count - 1] + 1
            x_count = _add_readers(keys[row] - line_start, lowest, out_shape[2], x_axis, xs, x_count)
            row += 1
        y_count = _add_readers(y, 0, out_shape[1], y_axis, ys, 0)
        z_count = _add_readers(z, 0, out_shape[0], z_axis, zs, 0)

        for i in range(z_count):
            for j in range(y_count):
                out_line_start = ((batch * out_shape[0] + zs[i]) * out_shape[1] + ys[j]) * out_shape[2]
                for k in range(x_count):
                    found[count + k] = out_line_start + xs[k]
                count += x_count
    return found[:count]


@kernel
def _without_repeats(keys: Array) -> Array:
    """Of sorted keys, which are overwritten."""
    count = min(1, len(keys))
    for i in range(1, len(keys)):
        keys[count] = keys[i]
        count += keys[i] != keys[count - 1]
    return keys[:count].copy()


@kernel
def _renumbered(keys: Array, shape: Shape, scale: Shape, shift: Shape, new_shape: Shape) -> Array:
    """The keys of position * scale + shift in a new grid, and then `_SENTINEL`."""
    result = np.full(len(keys) + 1, _SENTINEL)
    for row, key in enumerate(keys):
        batch, z, y, x = _decode(key, shape)
        plane = batch * new_shape[0] + z * scale[0] + shift[0]
        line = plane * new_shape[1] + y * scale[1] + shift[1]
        result[row] = line * new_shape[2] + x * scale[2] + shift[2]
    return result


@kernel
def _merge(
    start: int, stop: int, keys: Array, corners: Array, shape: Shape, taps: Shape, dilation: Shape, table: Array
) -> None:
    """Fills the table's rows from `start` to `stop`: a tile at a time, and in it a line of the window at a time."""
    first_inputs = np.empty(_TILE, np.uint64)
    for tile in range(start, stop, _TILE):
        tile_corners = corners[tile : min(tile + _TILE, stop)]
        tile_table = table[tile:]
        for line in range(taps[0] * taps[1]):
            z_offset = line // taps[1] * dilation[0]
            y_offset = line % taps[1] * dilation[1]
            distance = (z_offset * shape[1] + y_offset) * shape[2]

            # For each output, find the first key that is not before the line's first tap. Every round moves on either
            # the cursor or the output.
            cursor = np.uint64(np.searchsorted(keys, tile_corners[0] + distance))
            row = np.uint64(0)
            while row < np.uint64(len(tile_corners)):
                first_inputs[row] = cursor
                is_behind = np.uint64(keys[cursor] < tile_corners[row] + distance)
                cursor += is_behind
                row = row + _ONE - is_behind

            # From there, step along x.
            for i in range(len(tile_corners)):
                cursor = first_inputs[i]
                wanted = tile_corners[i] + distance
                for tap in range(line * taps[2], (line + 1) * taps[2]):
                    found = keys[cursor] == wanted
                    tile_table[i, np.uint64(tap)] = np.int32(cursor) | np.int32(found - 1)  # the cursor, or -1
                    cursor += np.uint64(found)
                    wanted += dilation[2]
                    while dilation[2] > 1 and keys[cursor] < wanted:
                        cursor += _ONE


@kernel
def _transpose(table: Array, transposed: Array) -> None:
    for row in range(table.shape[0]):
        for tap in range(table.shape[1]):
            transposed[table[row, tap], tap] = row  # -1 lands in a spare last row, which saves a branch
