"""Sparse convolution as an implicit matrix product: rows are gathered straight into the tiles.

A *pair* is an entry of the neighbour table that is not -1: an input row that an output row reads through some tap. Most
entries are -1, and each product has its way to avoid multiplying those zeros:

- Forward, a program keeps a tile of the output and skips the taps that none of its rows has. `row_order` puts similar
  rows into the same tile.
- The weight gradient sums over the rows, so it first compacts each tap's pairs into lists with no gaps.

`tiles` has the tile sizes.
"""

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
    """For each output, sums each tap's input row times that tap's matrix, in float32.

    With the table and the matrices transposed, this is the gradient for the input.

    Reference: `pcdet.ops.reference.convolution.convolve`.

    Args:
        features: `[input rows, in]`.
        weight: `[taps, in, out]`, of the same type.
        table: `[output rows, taps]` int32: the input row that each output and tap reads, or -1.

    Returns:
        `[output rows, out]`, of the features' type.
    """
    rows = len(table)
    taps, c_in, c_out = weight.shape
    output = features.new_empty(rows, c_out)
    tile, precision = tiles.choose(tiles.FORWARD, c_out, features)
    grid = (blocks(rows, tile.m), blocks(c_out, tile.n))
    inputs = (features.contiguous(), weight.contiguous(), table.contiguous(), row_order(table))
    _convolve(grid, *inputs, output, rows, taps, c_in, c_out, tile.m, tile.n, tile.k, precision, **tile.options)
    return output


def row_order(table: Tensor) -> Tensor:
    """Sorts a table's rows by which taps they have, so that a tile can skip most of those that its rows lack.

    The order changes no result, so it has no reference. It is kept for as long as the table lives.

    Args:
        table: `[output rows, taps]` int32.

    Returns:
        `[output rows]` int64: a permutation of the rows.
    """
    if table not in _orders:
        rows, taps = table.shape
        masks = table.new_empty(rows)
        grid = (blocks(rows, _MASKED_AT_ONCE),)
        _mask(grid, table.contiguous(), masks, rows, taps, _MASKED_AT_ONCE)
        _orders[table] = masks.argsort(stable=True)
    return _orders[table]


def weight_gradient(features: Tensor, gradient: Tensor, table: Tensor) -> Tensor:
    """For each tap, sums the outer products of its pairs' input rows and output gradients.

    The result has too few tiles to fill a GPU. So the rows are cut into *chunks*, each with its own programs and its
    own float32 sums ("split-K"). Unlike atomics, adding those up afterwards has a fixed order.

    Reference: `pcdet.ops.reference.convolution.weight_gradient`.

    Args:
        features: `[input rows, in]`.
        gradient: `[output rows, out]`, of the same type.
        table: `[output rows, taps]` int32: the input row that each output and tap reads, or -1.

    Returns:
        `[taps, in, out]`, of the features' type.
    """
    rows, taps = table.shape
    c_in = features.shape[1]
    c_out = gradient.shape[1]
    tile, precision = tiles.choose(tiles.GRADIENT, max(c_in, c_out), features)
    in_tiles = blocks(c_in, tile.m)
    out_tiles = blocks(c_out, tile.n)
    chunk_rows = _chunk_rows(rows, programs_per_chunk=taps * in_tiles * out_tiles)
    chunks = blocks(rows, chunk_rows)

    pair_lists = _list_pairs(table, chunks, chunk_rows)
    partial_sums = features.new_empty(chunks, taps, c_in, c_out, dtype=torch.float32)
    grid = (chunks * taps, in_tiles, out_tiles)
    inputs = (features.contiguous(), gradient.contiguous(), *pair_lists)
    constants = (c_in, c_out, tile.m, tile.n, tile.k, precision)
    _weight_gradient(grid, *inputs, partial_sums, chunk_rows, *constants, **tile.options)
    return partial_sums.sum(0).to(features.dtype)


def _chunk_rows(rows: int, programs_per_chunk: int) -> int:
    """The length of a chunk that gives about `_PROGRAMS` programs. It is a whole number of `_compact`'s steps."""
    wanted_chunks = max(1, _PROGRAMS // programs_per_chunk)
    steps = max(1, blocks(rows, wanted_chunks * _COMPACTED_AT_ONCE))
    return steps * _COMPACTED_AT_ONCE


def _list_pairs(table: Tensor, chunks: int, chunk_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each chunk and tap: its pairs' input rows, their output rows, and how many there are.

    Every list has room for a whole chunk, so the host never has to read a count.
    """
    rows, taps = table.shape
    input_rows = table.new_empty(chunks, taps, chunk_rows)
    output_rows = table.new_empty(chunks, taps, chunk_rows)
    pair_counts = table.new_empty(chunks, taps)
    grid = (taps, chunks)
    _compact(grid, table.contiguous(), input_rows, output_rows, pair_counts, rows, chunk_rows, taps, _COMPACTED_AT_ONCE)
    return input_rows, output_rows, pair_counts


@Kernel
def _convolve(
    features: tl.tensor,  # [input rows, C_IN]
    weight: tl.tensor,  # [TAPS, C_IN, C_OUT]
    table: tl.tensor,  # [rows, TAPS]
    order: tl.tensor,  # [rows], from `row_order`
    output: tl.tensor,  # out: [rows, C_OUT]
    rows: tl.int64,
    TAPS: tl.constexpr,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program computes `[M, N]` of the output: M rows that follow each other in `order`, and N channels.

    For each tap, and K input channels at a time, it multiplies `[M, K]` gathered features by `[K, N]` weights. The sums
    stay in registers through all the taps and are stored once, so nothing is scattered and added.
    """
    place = block(0, M)
    out_channel = block(1, N)
    is_row = place < rows
    row = tl.load(order + place, mask=is_row, other=0)

    total = tl.zeros((M, N), tl.float32)
    for tap in range(TAPS):
        input_row = tl.load(table + row * TAPS + tap, mask=is_row, other=-1).to(tl.int64)  # [M]
        if tl.max(input_row) >= 0:  # skips a tap that no row of the tile has
            for first_channel in range(0, C_IN, K):
                in_channel = first_channel + tl.arange(0, K)

                # A row that lacks the tap reads as zeros.
                feature_mask = (input_row >= 0)[:, None] & (in_channel < C_IN)[None, :]
                feature_pointers = features + input_row[:, None] * C_IN + in_channel[None, :]
                feature_tile = tl.load(feature_pointers, mask=feature_mask, other=0)

                weight_mask = (in_channel < C_IN)[:, None] & (out_channel < C_OUT)[None, :]
                weight_pointers = weight + (tap * C_IN + in_channel)[:, None] * C_OUT + out_channel[None, :]
                weight_tile = tl.load(weight_pointers, mask=weight_mask, other=0)

                total = tl.dot(feature_tile, weight_tile, total, input_precision=PRECISION)

    output_mask = is_row[:, None] & (out_channel < C_OUT)[None, :]
    output_pointers = output + row[:, None] * C_OUT + out_channel[None, :]
    tl.store(output_pointers, total.to(output.dtype.element_ty), mask=output_mask)


@Kernel
def _mask(
    table: tl.tensor,  # [rows, TAPS]
    masks: tl.tensor,  # out: [rows]
    rows: tl.int64,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program gives each of `BLOCK` rows an int32, with a bit for each tap that the row has.

    It reads `[BLOCK, 32]` entries at a time. Taps that are 32 apart share a bit, which only makes the sort less useful.
    """
    row = block(0, BLOCK)
    bit = tl.arange(0, 32)[None, :]
    bits = tl.zeros((BLOCK,), tl.int32)
    for first_tap in range(0, TAPS, 32):
        in_table = (row < rows)[:, None] & (first_tap + bit < TAPS)
        input_row = tl.load(table + row[:, None] * TAPS + (first_tap + bit), mask=in_table, other=-1)
        is_present = (input_row >= 0).to(tl.int32)
        bits |= tl.sum(is_present << bit, axis=1)  # the bits differ, so their sum is their OR
    tl.store(masks + row, bits, mask=row < rows)


@Kernel
def _compact(
    table: tl.tensor,  # [rows, TAPS]
    input_rows: tl.tensor,  # out: [chunks, TAPS, chunk_rows]
    output_rows: tl.tensor,  # out: [chunks, TAPS, chunk_rows]
    pair_counts: tl.tensor,  # out: [chunks, TAPS]
    rows: tl.int64,
    chunk_rows: tl.int64,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program lists the pairs of one tap in one chunk, from `[BLOCK]` rows at a time.

    A prefix sum gives each pair its slot, so the list keeps the order of the rows.
    """
    tap = program(0)
    chunk = program(1)
    pair_list = chunk * TAPS + tap
    pair_count = tl.zeros((), tl.int64)
    for first_row in range(0, chunk_rows, BLOCK):
        row = chunk * chunk_rows + first_row + tl.arange(0, BLOCK)
        input_row = tl.load(table + row * TAPS + tap, mask=row < rows, other=-1)
        is_pair = input_row >= 0
        slot = pair_list * chunk_rows + pair_count + tl.cumsum(is_pair.to(tl.int32), axis=0) - 1
        tl.store(input_rows + slot, input_row, mask=is_pair)
        tl.store(output_rows + slot, row.to(tl.int32), mask=is_pair)
        pair_count += tl.sum(is_pair.to(tl.int32))
    tl.store(pair_counts + pair_list, pair_count.to(tl.int32))


@Kernel
def _weight_gradient(
    features: tl.tensor,  # [input rows, C_IN]
    gradient: tl.tensor,  # [output rows, C_OUT]
    input_rows: tl.tensor,  # [lists, chunk_rows], with a list for each chunk and tap
    output_rows: tl.tensor,  # [lists, chunk_rows]
    pair_counts: tl.tensor,  # [lists]
    partial_sums: tl.tensor,  # out: [lists, C_IN, C_OUT]
    chunk_rows: tl.int64,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program sums the outer products of one list of pairs, for M input and N output channels.

    For K pairs at a time it gathers `[K, M]` features and `[K, N]` gradients. The first, transposed, times the second
    is the sum of those K outer products, `[M, N]`.
    """
    pair_list = program(0)
    in_channel = block(1, M)
    out_channel = block(2, N)
    pair_count = tl.load(pair_counts + pair_list).to(tl.int64)

    total = tl.zeros((M, N), tl.float32)
    for first_pair in range(0, pair_count, K):
        pair = tl.arange(0, K).to(tl.int64) + first_pair
        list_start = pair_list * chunk_rows
        input_row = tl.load(input_rows + list_start + pair, mask=pair < pair_count, other=0).to(tl.int64)
        output_row = tl.load(output_rows + list_start + pair, mask=pair < pair_count, other=0).to(tl.int64)
        is_pair = (pair < pair_count)[:, None]

        feature_pointers = features + input_row[:, None] * C_IN + in_channel[None, :]
        feature_tile = tl.load(feature_pointers, mask=is_pair & (in_channel < C_IN)[None, :], other=0)

        gradient_pointers = gradient + output_row[:, None] * C_OUT + out_channel[None, :]
        gradient_tile = tl.load(gradient_pointers, mask=is_pair & (out_channel < C_OUT)[None, :], other=0)

        total = tl.dot(tl.trans(feature_tile), gradient_tile, total, input_precision=PRECISION)

    sum_mask = (in_channel < C_IN)[:, None] & (out_channel < C_OUT)[None, :]
    sum_pointers = partial_sums + (pair_list * C_IN + in_channel)[:, None] * C_OUT + out_channel[None, :]
    tl.store(sum_pointers, total, mask=sum_mask)
