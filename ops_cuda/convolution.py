"""Sparse convolution as an implicit matrix product: rows are gathered straight into the tiles."""

import torch
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ops_cuda import tiles
from ops_cuda.launch import Kernel, block, blocks, program

_PROGRAMS = 1024  # for a weight gradient: enough to fill a GPU, few enough to keep the partial sums small
_COMPACTED_AT_ONCE = 512  # rows
_MASKED_AT_ONCE = 128  # rows
_orders = WeakIdKeyDictionary()  # by table: several layers use one, forward and backward


def convolve(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """`[N, in]`, `[taps, in, out]`, `[M, taps]` -> `[M, out]`. With the weights transposed, the input gradient."""
    rows, (taps, c_in, c_out) = len(table), weight.shape
    output = features.new_empty(rows, c_out)
    tile, precision = tiles.choose(tiles.FORWARD, c_out, features)
    grid = blocks(rows, tile.m), blocks(c_out, tile.n)
    operands = features.contiguous(), weight.contiguous(), table.contiguous(), row_order(table)
    _convolve(grid, *operands, output, rows, taps, c_in, c_out, tile.m, tile.n, tile.k, precision, **tile.options)
    return output


def row_order(table: Tensor) -> Tensor:
    """`[M]`: the rows, sorted by which taps they have, so that a tile can skip most of those that its rows lack.

    The order changes no result.
    """
    if table not in _orders:
        (rows, taps), masks = table.shape, table.new_empty(len(table))
        _mask((blocks(rows, _MASKED_AT_ONCE),), table.contiguous(), masks, rows, taps, _MASKED_AT_ONCE)
        _orders[table] = masks.argsort(stable=True)
    return _orders[table]


def weight_gradient(features: Tensor, gradient: Tensor, table: Tensor) -> Tensor:
    """`[N, in]`, `[M, out]`, `[M, taps]` -> `[taps, in, out]`.

    The rows are cut into chunks, each with its own float32 sums. Unlike atomics, adding those up has a fixed order.
    """
    (rows, taps), c_in, c_out = table.shape, features.shape[1], gradient.shape[1]
    tile, precision = tiles.choose(tiles.GRADIENT, max(c_in, c_out), features)
    per_tap = blocks(c_in, tile.m) * blocks(c_out, tile.n)
    wanted_chunks = max(1, _PROGRAMS // (taps * per_tap))
    chunk = max(1, blocks(rows, wanted_chunks * _COMPACTED_AT_ONCE)) * _COMPACTED_AT_ONCE
    chunks = blocks(rows, chunk)

    sources, targets = (table.new_empty(chunks, taps, chunk) for _ in range(2))
    counts = table.new_empty(chunks, taps)
    _compact((taps, chunks), table.contiguous(), sources, targets, counts, rows, chunk, taps, _COMPACTED_AT_ONCE)
    partial = features.new_empty(chunks, taps, c_in, c_out, dtype=torch.float32)
    operands = features.contiguous(), gradient.contiguous(), sources, targets, counts
    shape = c_in, c_out, tile.m, tile.n, tile.k, precision
    _weight_gradient(
        (chunks * taps, blocks(c_in, tile.m), blocks(c_out, tile.n)),
        *operands,
        partial,
        chunk,
        *shape,
        **tile.options,
    )
    return partial.sum(0).to(features.dtype)


@Kernel
def _mask(table: tl.tensor, masks: tl.tensor, rows: tl.int64, TAPS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """A bit for each tap that a row has. Those of a large kernel share bits."""
    row, bit, bits = block(0, BLOCK), tl.arange(0, 32)[None, :], tl.zeros((BLOCK,), tl.int32)
    for first in range(0, TAPS, 32):
        inside = (row < rows)[:, None] & (first + bit < TAPS)
        source = tl.load(table + row[:, None] * TAPS + (first + bit), mask=inside, other=-1)
        bits |= tl.sum((source >= 0).to(tl.int32) << bit, 1)
    tl.store(masks + row, bits, mask=row < rows)


@Kernel
def _convolve(
    x: tl.tensor,
    w: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    y: tl.tensor,
    rows: tl.int64,
    TAPS: tl.constexpr,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    place, column = block(0, M), block(1, N)
    row = tl.load(order + place, mask=place < rows, other=0)
    total = tl.zeros((M, N), tl.float32)
    for tap in range(TAPS):
        source = tl.load(table + row * TAPS + tap, mask=place < rows, other=-1).to(tl.int64)
        if tl.max(source) >= 0:
            for first in range(0, C_IN, K):
                channel = first + tl.arange(0, K)
                gathered = (source >= 0)[:, None] & (channel < C_IN)[None, :]
                a = tl.load(x + source[:, None] * C_IN + channel[None, :], mask=gathered, other=0)
                within = (channel < C_IN)[:, None] & (column < C_OUT)[None, :]
                b = tl.load(w + (tap * C_IN + channel)[:, None] * C_OUT + column[None, :], mask=within, other=0)
                total = tl.dot(a, b, total, input_precision=PRECISION)
    stored = (place < rows)[:, None] & (column < C_OUT)[None, :]
    tl.store(y + row[:, None] * C_OUT + column[None, :], total.to(y.dtype.element_ty), mask=stored)


@Kernel
def _compact(
    table: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    counts: tl.tensor,
    rows: tl.int64,
    chunk: tl.int64,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists the pairs of one tap in one chunk, in order."""
    tap, part = program(0), program(1)
    listing, count = part * TAPS + tap, tl.zeros((), tl.int64)
    for first in range(0, chunk, BLOCK):
        row = part * chunk + first + tl.arange(0, BLOCK)
        source = tl.load(table + row * TAPS + tap, mask=row < rows, other=-1)
        present = (source >= 0).to(tl.int32)
        slot = listing * chunk + count + tl.cumsum(present, 0) - 1
        tl.store(sources + slot, source, mask=source >= 0)
        tl.store(targets + slot, row.to(tl.int32), mask=source >= 0)
        count += tl.sum(present)
    tl.store(counts + listing, count.to(tl.int32))


@Kernel
def _weight_gradient(
    x: tl.tensor,
    gradient: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    counts: tl.tensor,
    partial: tl.tensor,
    chunk: tl.int64,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One tile of the sum of outer products over one listing of pairs."""
    listing, channel, column = program(0), block(1, M), block(2, N)
    count = tl.load(counts + listing).to(tl.int64)
    total = tl.zeros((M, N), tl.float32)
    for first in range(0, count, K):
        pair = tl.arange(0, K).to(tl.int64) + first
        source = tl.load(sources + listing * chunk + pair, mask=pair < count, other=0).to(tl.int64)
        target = tl.load(targets + listing * chunk + pair, mask=pair < count, other=0).to(tl.int64)
        listed = (pair < count)[:, None]
        a = tl.load(x + source[:, None] * C_IN + channel[None, :], mask=listed & (channel < C_IN)[None, :], other=0)
        b = tl.load(
            gradient + target[:, None] * C_OUT + column[None, :], mask=listed & (column < C_OUT)[None, :], other=0
        )
        total = tl.dot(tl.trans(a), b, total, input_precision=PRECISION)
    stored = (channel < C_IN)[:, None] & (column < C_OUT)[None, :]
    tl.store(partial + (listing * C_IN + channel)[:, None] * C_OUT + column[None, :], total, mask=stored)
