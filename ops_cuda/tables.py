"""Neighbour tables by binary search in sorted keys. `pcdet.ops.window` describes keys, tables and windows."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks, program

Shape = tuple[int, ...]
Window = Sequence[Shape]  # kernel, stride, padding and dilation, each for z, y and x
_BLOCK = 256


def output_keys(keys: Tensor, shape: Shape, window: Window) -> Tensor:
    """One host read, for the number of outputs."""
    axes = list(zip(*window, strict=True))
    out_shape = [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, (k, s, p, d) in zip(shape, axes, strict=True)]
    # Along an axis, only every period-th tap can land on an output: 2 x 2 x 2 of the usual 27.
    periods = [s // math.gcd(s, d) for _, s, _, d in axes]
    slots = [blocks(k, period) for (k, *_), period in zip(axes, periods, strict=True)]
    # One -1 is certain, so it can be cut off blindly.
    candidates = keys.new_full((math.prod(slots) * len(keys) + 1,), -1)
    constants = [value for axis, period in zip(axes, periods, strict=True) for value in (*axis, period)]
    grid = blocks(len(keys), _BLOCK), math.prod(slots)
    _candidates(grid, keys.contiguous(), candidates, len(keys), *shape, *out_shape, *constants, *slots[1:], _BLOCK)
    return candidates.unique()[1:]


def neighbour_table(keys: Tensor, shape: Shape, out_keys: Tensor, out_shape: Shape, window: Window) -> Tensor:
    kernel = window[0]
    table = keys.new_empty(len(out_keys), math.prod(kernel), dtype=torch.int32)
    counts = len(keys), len(keys).bit_length(), len(out_keys), *shape, *out_shape
    constants = [value for axis in zip(*window, strict=True) for value in axis]
    grid = blocks(len(out_keys), _BLOCK), kernel[0] * kernel[1]
    _search(grid, keys.contiguous(), out_keys.contiguous(), table, *counts, *constants, _BLOCK)
    return table


def transpose_table(table: Tensor, input_rows: int) -> Tensor:
    transposed = table.new_full((input_rows, table.shape[1]), -1)
    _transpose((blocks(table.numel(), _BLOCK),), table.contiguous(), transposed, table.numel(), table.shape[1], _BLOCK)
    return transposed


@triton.jit
def _decode(key: tl.tensor, depth: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    line = key // width
    plane = line // height
    batch = plane // depth
    return batch, plane - batch * depth, line - plane * height, key - line * width


@triton.jit
def lower_bound(
    keys: tl.tensor, count: tl.tensor, halvings: tl.tensor, wanted: tl.tensor, searching: tl.tensor
) -> tl.tensor:
    """The first of the sorted keys that is not below `wanted`."""
    cursor, end = tl.zeros_like(wanted), tl.zeros_like(wanted) + count
    for _ in range(halvings):
        middle, unsettled = (cursor + end) >> 1, searching & (cursor < end)
        below = unsettled & (tl.load(keys + middle, mask=unsettled, other=0) < wanted)
        cursor, end = tl.where(below, middle + 1, cursor), tl.where(below, end, middle)
    return cursor


@triton.jit
def _reader(
    position: tl.tensor, slot: tl.tensor, size: tl.tensor,
    K: tl.constexpr, S: tl.constexpr, P: tl.constexpr, D: tl.constexpr, PERIOD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Along one axis, the `slot`-th output that reads `position`, or -1."""
    output = tl.zeros_like(position) - 1
    for phase in tl.static_range(PERIOD):
        tap = slot * PERIOD + phase
        scaled = position + P - tap * D
        output = tl.where((tap < K) & (scaled >= 0) & (scaled % S == 0) & (scaled // S < size), scaled // S, output)
    return output


@Kernel
def _candidates(
    keys: tl.tensor, candidates: tl.tensor, rows: tl.int64,
    depth: tl.int64, height: tl.int64, width: tl.int64,
    out_depth: tl.int64, out_height: tl.int64, out_width: tl.int64,
    KZ: tl.constexpr, SZ: tl.constexpr, PZ: tl.constexpr, DZ: tl.constexpr, PERIOD_Z: tl.constexpr,
    KY: tl.constexpr, SY: tl.constexpr, PY: tl.constexpr, DY: tl.constexpr, PERIOD_Y: tl.constexpr,
    KX: tl.constexpr, SX: tl.constexpr, PX: tl.constexpr, DX: tl.constexpr, PERIOD_X: tl.constexpr,
    SLOTS_Y: tl.constexpr, SLOTS_X: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, slot = block(0, BLOCK), program(1)
    batch, z, y, x = _decode(tl.load(keys + row, mask=row < rows, other=0), depth, height, width)
    z = _reader(z, slot // (SLOTS_Y * SLOTS_X), out_depth, KZ, SZ, PZ, DZ, PERIOD_Z)
    y = _reader(y, slot // SLOTS_X % SLOTS_Y, out_height, KY, SY, PY, DY, PERIOD_Y)
    x = _reader(x, slot % SLOTS_X, out_width, KX, SX, PX, DX, PERIOD_X)
    key = ((batch * out_depth + z) * out_height + y) * out_width + x
    tl.store(candidates + slot * rows + row, key, mask=(row < rows) & (z >= 0) & (y >= 0) & (x >= 0))


@Kernel
def _search(
    keys: tl.tensor, out_keys: tl.tensor, table: tl.tensor, count: tl.int64, halvings: tl.int64, rows: tl.int64,
    depth: tl.int64, height: tl.int64, width: tl.int64,
    out_depth: tl.int64, out_height: tl.int64, out_width: tl.int64,
    KZ: tl.constexpr, SZ: tl.constexpr, PZ: tl.constexpr, DZ: tl.constexpr,
    KY: tl.constexpr, SY: tl.constexpr, PY: tl.constexpr, DY: tl.constexpr,
    KX: tl.constexpr, SX: tl.constexpr, PX: tl.constexpr, DX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One line of taps for each output row: a binary search for the first, then steps along x."""
    row, line = block(0, BLOCK), program(1)
    batch, z, y, x = _decode(tl.load(out_keys + row, mask=row < rows, other=0), out_depth, out_height, out_width)
    z, y, x = z * SZ - PZ + line // KY * DZ, y * SY - PY + line % KY * DY, x * SX - PX
    searching = (row < rows) & (z >= 0) & (z < depth) & (y >= 0) & (y < height)
    wanted = ((batch * depth + z) * height + y) * width + x

    cursor = lower_bound(keys, count, halvings, wanted, searching)
    for tap in tl.static_range(KX):
        readable = searching & (cursor < count)
        key = tl.load(keys + cursor, mask=readable, other=0)
        found = readable & (key == wanted) & (x >= 0) & (x < width)
        tl.store(table + (row * (KZ * KY) + line) * KX + tap, tl.where(found, cursor, -1).to(tl.int32), mask=row < rows)
        x, wanted = x + DX, wanted + DX
        for _ in range(DX):  # keys are unique, so at most this many lie before the next tap
            movable = searching & (cursor < count)
            cursor += (movable & (tl.load(keys + cursor, mask=movable, other=0) < wanted)).to(tl.int64)


@Kernel
def _transpose(
    table: tl.tensor, transposed: tl.tensor, entries: tl.int64, TAPS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """No tap reads one input twice, so no two stores meet."""
    entry = block(0, BLOCK)
    source = tl.load(table + entry, mask=entry < entries, other=-1).to(tl.int64)
    tl.store(transposed + source * TAPS + entry % TAPS, (entry // TAPS).to(tl.int32), mask=source >= 0)
