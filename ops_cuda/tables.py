"""Neighbour tables by binary search in sorted keys. `pcdet.ops.window` explains keys, taps, tables and windows.

A *line* is the cells that differ only in x. Their keys are consecutive, so one search finds a whole line of taps: nine
searches for a 3 x 3 x 3 window, with no hash table to build.

In the kernels, K, S, P and D are the window's kernel size, stride, padding and dilation. Along each axis, tap k of
output o reads the input at o * S - P + k * D. They are compile-time constants, which makes dividing by them cheap.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks, program

Shape = tuple[int, ...]
Window = Sequence[Shape]  # kernel, stride, padding and dilation, each for z, y and x

_BLOCK = 256  # keys, or entries of a table, for one program


def output_keys(keys: Tensor, shape: Shape, window: Window) -> Tensor:
    """Finds the active outputs of a convolution or a pooling. It takes one host read, for their number.

    Every input lists the outputs that read it, and the repeats are sorted out. With a stride, most taps land between
    outputs: along an axis, at most one in every `period` consecutive taps hits one. Such a group of taps shares a
    *slot* in the list, so the usual 27 taps with stride 2 need only 2 x 2 x 2 slots.

    Reference: `pcdet.ops.reference.tables.output_keys`.

    Args:
        keys: `[N]` int64: the active inputs.
        shape: Their grid, by z, y and x.
        window: The layer's geometry.

    Returns:
        `[M]` int64: the sorted keys, in the output grid, of the outputs that read any input.
    """
    out_shape = []
    slots = []
    axis_constants = []
    for size, kernel, stride, padding, dilation in zip(shape, *window, strict=True):
        span = dilation * (kernel - 1) + 1
        out_shape.append((size + 2 * padding - span) // stride + 1)
        period = stride // math.gcd(stride, dilation)
        slots.append(blocks(kernel, period))
        axis_constants += [kernel, stride, padding, dilation, period]

    rows = len(keys)
    # With one spare entry a -1 is certain to be present, so dropping it needs no second host read.
    candidates = keys.new_full((math.prod(slots) * rows + 1,), -1)
    grid = (blocks(rows, _BLOCK), math.prod(slots))
    _candidates(grid, keys.contiguous(), candidates, rows, *shape, *out_shape, *axis_constants, *slots[1:], _BLOCK)
    return candidates.unique()[1:]


def neighbour_table(keys: Tensor, shape: Shape, out_keys: Tensor, out_shape: Shape, window: Window) -> Tensor:
    """Finds the input that each tap of each output reads.

    Reference: `pcdet.ops.reference.tables.neighbour_table`.

    Args:
        keys: `[N]` int64: the active inputs, sorted and distinct.
        shape: Their grid, by z, y and x.
        out_keys: `[M]` int64: the active outputs.
        out_shape: Their grid.
        window: The layer's geometry.

    Returns:
        `[M, taps]` int32: a row of `keys`, or -1.
    """
    kernel = window[0]
    rows = len(out_keys)
    table = keys.new_empty(rows, math.prod(kernel), dtype=torch.int32)
    axis_constants: list[int] = []
    for axis in zip(*window, strict=True):
        axis_constants += axis

    lines = kernel[0] * kernel[1]
    halvings = len(keys).bit_length()
    grid = (blocks(rows, _BLOCK), lines)
    inputs = (keys.contiguous(), out_keys.contiguous())
    _search(grid, *inputs, table, len(keys), halvings, rows, *shape, *out_shape, *axis_constants, _BLOCK)
    return table


def transpose_table(table: Tensor, input_rows: int) -> Tensor:
    """Turns a table around, for a gradient or an inverse convolution.

    Reference: `pcdet.ops.reference.tables.transpose_table`.

    Args:
        table: `[M, taps]` int32: the input row that each output and tap reads, or -1.
        input_rows: N, the number of inputs.

    Returns:
        `[N, taps]` int32: the output row that reads each input through each tap, or -1.
    """
    taps = table.shape[1]
    entries = table.numel()
    transposed = table.new_full((input_rows, taps), -1)
    grid = (blocks(entries, _BLOCK),)
    _transpose(grid, table.contiguous(), transposed, entries, taps, _BLOCK)
    return transposed


@triton.jit
def lower_bound(
    keys: tl.tensor, key_count: tl.tensor, halvings: tl.tensor, wanted: tl.tensor, is_searching: tl.tensor
) -> tl.tensor:
    """A binary search in every lane of a tile.

    The lanes go in step, so all take the number of rounds that the longest search can need.

    Args:
        keys: A pointer to sorted int64 keys.
        key_count: How many there are.
        halvings: The number of rounds, `key_count.bit_length()`.
        wanted: A tile of int64 keys.
        is_searching: A mask of the same shape. The other lanes read nothing, and their result means nothing.

    Returns:
        For each lane, the row of the first key that is not below `wanted`, or `key_count` if all are.
    """
    low = tl.zeros_like(wanted)
    high = tl.zeros_like(wanted) + key_count
    for _ in range(halvings):
        middle = (low + high) >> 1
        is_unsettled = is_searching & (low < high)
        key = tl.load(keys + middle, mask=is_unsettled, other=0)
        is_below = is_unsettled & (key < wanted)
        low = tl.where(is_below, middle + 1, low)
        high = tl.where(is_below, high, middle)
    return low


@triton.jit
def _decode(key: tl.tensor, depth: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """batch, z, y, x. The remainders come from the quotients, since a 64-bit division is slow on a GPU."""
    line = key // width
    plane = line // height
    batch = plane // depth
    z = plane - batch * depth
    y = line - plane * height
    x = key - line * width
    return batch, z, y, x


@Kernel
def _candidates(
    keys: tl.tensor,  # [rows]
    candidates: tl.tensor,  # out: [slots, rows], -1 at first
    rows: tl.int64,
    depth: tl.int64, height: tl.int64, width: tl.int64,
    out_depth: tl.int64, out_height: tl.int64, out_width: tl.int64,
    KZ: tl.constexpr, SZ: tl.constexpr, PZ: tl.constexpr, DZ: tl.constexpr, PERIOD_Z: tl.constexpr,
    KY: tl.constexpr, SY: tl.constexpr, PY: tl.constexpr, DY: tl.constexpr, PERIOD_Y: tl.constexpr,
    KX: tl.constexpr, SX: tl.constexpr, PX: tl.constexpr, DX: tl.constexpr, PERIOD_X: tl.constexpr,
    SLOTS_Y: tl.constexpr, SLOTS_X: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program fills one slot for `[BLOCK]` inputs, with the key of the output that reads each, if there is one."""
    row = block(0, BLOCK)
    slot = program(1)  # counts through the slots of z, y and x, with x the fastest
    key = tl.load(keys + row, mask=row < rows, other=0)
    batch, z, y, x = _decode(key, depth, height, width)

    out_z = _output_in_slot(z, slot // (SLOTS_Y * SLOTS_X), out_depth, KZ, SZ, PZ, DZ, PERIOD_Z)
    out_y = _output_in_slot(y, slot // SLOTS_X % SLOTS_Y, out_height, KY, SY, PY, DY, PERIOD_Y)
    out_x = _output_in_slot(x, slot % SLOTS_X, out_width, KX, SX, PX, DX, PERIOD_X)
    out_key = ((batch * out_depth + out_z) * out_height + out_y) * out_width + out_x
    tl.store(candidates + slot * rows + row, out_key, mask=(row < rows) & (out_z >= 0) & (out_y >= 0) & (out_x >= 0))


@triton.jit
def _output_in_slot(
    position: tl.tensor,
    slot: tl.tensor,
    out_size: tl.tensor,
    K: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
    D: tl.constexpr,
    PERIOD: tl.constexpr,
) -> tl.tensor:
    """Along one axis, the output that reads `position` through one of the slot's `PERIOD` taps, or -1."""
    output = tl.zeros_like(position) - 1
    for phase in tl.static_range(PERIOD):  # unrolled
        tap = slot * PERIOD + phase
        scaled = position + P - tap * D  # the output times the stride
        hits_output = (tap < K) & (scaled >= 0) & (scaled % S == 0) & (scaled // S < out_size)
        output = tl.where(hits_output, scaled // S, output)
    return output


@Kernel
def _search(
    keys: tl.tensor,  # [key_count], sorted
    out_keys: tl.tensor,  # [rows]
    table: tl.tensor,  # out: [rows, KZ * KY, KX]
    key_count: tl.int64,
    halvings: tl.int64,
    rows: tl.int64,
    depth: tl.int64, height: tl.int64, width: tl.int64,
    out_depth: tl.int64, out_height: tl.int64, out_width: tl.int64,
    KZ: tl.constexpr, SZ: tl.constexpr, PZ: tl.constexpr, DZ: tl.constexpr,
    KY: tl.constexpr, SY: tl.constexpr, PY: tl.constexpr, DY: tl.constexpr,
    KX: tl.constexpr, SX: tl.constexpr, PX: tl.constexpr, DX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program fills one line of taps for `[BLOCK]` outputs: a binary search for the first, then steps along x."""
    row = block(0, BLOCK)
    line = program(1)
    out_key = tl.load(out_keys + row, mask=row < rows, other=0)
    batch, out_z, out_y, out_x = _decode(out_key, out_depth, out_height, out_width)

    # The input under the line's first tap. If only x is outside the grid, a later tap may still be inside.
    z = out_z * SZ - PZ + line // KY * DZ
    y = out_y * SY - PY + line % KY * DY
    x = out_x * SX - PX
    is_searching = (row < rows) & (z >= 0) & (z < depth) & (y >= 0) & (y < height)
    wanted = ((batch * depth + z) * height + y) * width + x

    cursor = lower_bound(keys, key_count, halvings, wanted, is_searching)
    for tap in tl.static_range(KX):
        can_read = is_searching & (cursor < key_count)
        key = tl.load(keys + cursor, mask=can_read, other=0)
        # With x outside the grid, `wanted` is the key of a cell in another line.
        is_found = can_read & (key == wanted) & (x >= 0) & (x < width)
        entry = table + (row * (KZ * KY) + line) * KX + tap
        tl.store(entry, tl.where(is_found, cursor, -1).to(tl.int32), mask=row < rows)

        x += DX
        wanted += DX
        for _ in range(DX):  # keys are distinct, so at most this many lie before the next tap
            can_move = is_searching & (cursor < key_count)
            is_behind = can_move & (tl.load(keys + cursor, mask=can_move, other=0) < wanted)
            cursor += is_behind.to(tl.int64)


@Kernel
def _transpose(
    table: tl.tensor,  # [output rows, TAPS]
    transposed: tl.tensor,  # out: [input rows, TAPS], -1 at first
    entries: tl.int64,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program scatters `[BLOCK]` entries of the table. No tap reads one input twice, so no two stores meet."""
    entry = block(0, BLOCK)
    input_row = tl.load(table + entry, mask=entry < entries, other=-1).to(tl.int64)
    destination = transposed + input_row * TAPS + entry % TAPS
    output_row = (entry // TAPS).to(tl.int32)
    tl.store(destination, output_row, mask=input_row >= 0)
