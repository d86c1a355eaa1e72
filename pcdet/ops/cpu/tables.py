"""Neighbour tables by merging sorted keys: one cursor for each line of taps, and none ever moves back."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from pcdet.geometry import Array
from pcdet.ops.cpu.jit import kernel, parallel_kernel, run_shares
from pcdet.ops.window import Shape, Window

_ROWS_PER_TASK = 2048
_BEYOND = np.iinfo(np.int64).max  # ends the keys, so that a cursor needs no bounds check


def reached_keys(keys: Tensor, shape: Shape, window: Window) -> Tensor:
    candidates = _candidates(keys.contiguous().numpy(), shape, window.output_shape(shape), np.array(window))
    candidates.sort()
    return torch.from_numpy(_without_repeats(candidates))


def neighbour_table(keys: Tensor, shape: Shape, out_keys: Tensor, out_shape: Shape, window: Window) -> Tensor:
    table = torch.empty(len(out_keys), window.taps, dtype=torch.int32)
    inputs, outputs = np.append(keys.numpy(), _BEYOND), out_keys.contiguous().numpy()
    arguments = inputs, shape, outputs, out_shape, np.array(window), table.numpy()
    run_shares(_merge, _merge_in_parallel, -(-len(outputs) // _ROWS_PER_TASK), *arguments)
    return table


def transpose_table(table: Tensor, input_rows: int) -> Tensor:
    transposed = table.new_full((input_rows + 1, table.shape[1]), -1)
    _transpose(table.contiguous().numpy(), transposed.numpy())
    return transposed[:input_rows]


@kernel
def _decode(key: int, shape: Shape) -> tuple[int, int, int, int]:
    line, x = divmod(key, shape[2])
    plane, y = divmod(line, shape[1])
    batch, z = divmod(plane, shape[0])
    return batch, z, y, x


@kernel
def _readers(position: int, size: int, axis: Array, found: Array) -> int:
    """Put the outputs along one axis that read `position` into `found`, and count them."""
    taps, stride, padding, dilation = axis[0], axis[1], axis[2], axis[3]
    count = 0
    for tap in range(taps):
        output, remainder = divmod(position + padding - tap * dilation, stride)
        found[count] = output
        count += (remainder == 0) & (output >= 0) & (output < size)
    return count


@kernel
def _candidates(keys: Array, shape: Shape, out_shape: Shape, window: Array) -> Array:
    """The output keys that each input reaches, with repeats. `window: [4, 3]`."""
    axes = np.ascontiguousarray(window.T)
    zs, ys, xs = (np.empty(axes[0, 0], np.int64), np.empty(axes[1, 0], np.int64), np.empty(axes[2, 0], np.int64))
    found, count = np.empty(len(keys) * len(zs) * len(ys) * len(xs), np.int64), 0  # most pages stay untouched
    for key in keys:
        batch, z, y, x = _decode(key, shape)
        z_count, y_count = _readers(z, out_shape[0], axes[0], zs), _readers(y, out_shape[1], axes[1], ys)
        x_count = _readers(x, out_shape[2], axes[2], xs)
        for i in range(z_count):
            for j in range(y_count):
                line = ((batch * out_shape[0] + zs[i]) * out_shape[1] + ys[j]) * out_shape[2]
                for k in range(x_count):
                    found[count] = line + xs[k]
                    count += 1
    return found[:count]


@kernel
def _without_repeats(keys: Array) -> Array:
    count = min(1, len(keys))
    for i in range(1, len(keys)):
        keys[count] = keys[i]
        count += keys[i] != keys[count - 1]
    return keys[:count].copy()


@kernel
def _merge(
    share: int, shares: int, keys: Array, shape: Shape, out_keys: Array, out_shape: Shape, window: Array, table: Array
) -> None:
    taps, stride, padding, dilation = window[0], window[1], window[2], window[3]
    cursors = np.empty(taps[0] * taps[1], np.int64)
    for start in range(share * _ROWS_PER_TASK, len(out_keys), shares * _ROWS_PER_TASK):
        stop = min(start + _ROWS_PER_TASK, len(out_keys))
        table[start:stop] = -1
        cursors[:] = -1
        for row in range(start, stop):
            batch, out_z, out_y, out_x = _decode(out_keys[row], out_shape)
            first_x = out_x * stride[2] - padding[2]
            last_x = min(first_x + (taps[2] - 1) * dilation[2], shape[2] - 1)
            for i in range(taps[0]):
                z = out_z * stride[0] - padding[0] + i * dilation[0]
                for j in range(taps[1]):
                    y = out_y * stride[1] - padding[1] + j * dilation[1]
                    if not (0 <= z < shape[0] and 0 <= y < shape[1]):
                        continue
                    line, tap_line = ((batch * shape[0] + z) * shape[1] + y) * shape[2], i * taps[1] + j
                    lowest, cursor = line + max(first_x, 0), cursors[tap_line]
                    if cursor < 0:
                        cursor = np.searchsorted(keys, lowest)
                    while keys[cursor] < lowest:
                        cursor += 1
                    cursors[tap_line] = cursor
                    while keys[cursor] <= line + last_x:
                        offset = keys[cursor] - line - first_x
                        if dilation[2] == 1:  # the usual case, without a division
                            table[row, tap_line * taps[2] + offset] = cursor
                        elif offset % dilation[2] == 0:
                            table[row, tap_line * taps[2] + offset // dilation[2]] = cursor
                        cursor += 1


@parallel_kernel
def _merge_in_parallel(
    shares: int, keys: Array, shape: Shape, out_keys: Array, out_shape: Shape, window: Array, table: Array
) -> None:
    for share in prange(shares):
        _merge(np.int64(share), shares, keys, shape, out_keys, out_shape, window, table)


@kernel
def _transpose(table: Array, transposed: Array) -> None:
    for row in range(table.shape[0]):
        for tap in range(table.shape[1]):
            transposed[table[row, tap], tap] = row  # -1 lands in a spare last row, which saves a branch
