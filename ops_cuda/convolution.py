"""Sparse convolution as an implicit matrix product: rows are gathered straight into the tiles.

A *pair* is an entry of the neighbour table that is not -1: an input row that an output row reads through some tap. Both
products run one flat loop over a list from `work_lists`, with no branch in it. That lets Triton load the operands of
the next steps while it multiplies those of this one. `tiles` has the tile sizes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_cuda import tiles
from ops_cuda.launch import Kernel, block, blocks, program
from ops_cuda.work_lists import pairs_of, visits_of

_PROGRAMS = 1024  # for a weight gradient: enough to fill a GPU, few enough to keep the partial sums small
_LEAST_ROWS_IN_A_SPLIT = 512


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
    return _launch(_convolve, features, weight, table)


def convolve_and_normalise(
    features: Tensor,
    weight: Tensor,
    table: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor,
    shift: Tensor,
    epsilon: float,
    relu: bool,
) -> Tensor:
    """`convolve`, a bias, a BatchNorm with fixed statistics and perhaps a ReLU, before the sums leave the registers.

    Reference: `pcdet.ops.reference.convolution.convolve_and_normalise`, which explains the arguments.
    """
    if bias is not None:
        bias = bias.contiguous()
    norm = [values.contiguous() for values in (mean, variance, scale, shift)]
    return _launch(_convolve_and_normalise, features, weight, table, bias, *norm, epsilon, relu)


def _launch(kernel: Kernel, features: Tensor, weight: Tensor, table: Tensor, *last_arguments: object) -> Tensor:
    """Runs a forward kernel, with a program for each tile of the output."""
    rows = len(table)
    taps, c_in, c_out = weight.shape
    output = features.new_empty(rows, c_out)
    tile, precision = tiles.choose(tiles.FORWARD, c_out, features)
    grid = (blocks(rows, tile.m), blocks(c_out, tile.n))
    inputs = (features.contiguous(), weight.contiguous(), *visits_of(table, tile.m))
    constants = (taps, c_in, c_out, tile.m, tile.n, tile.k, precision)
    kernel(grid, *inputs, output, rows, *constants, *last_arguments, **tile.options)
    return output


def weight_gradient(features: Tensor, gradient: Tensor, table: Tensor) -> Tensor:
    """For each tap, sums the outer products of its pairs' input rows and output gradients.

    The result has too few tiles to fill a GPU. So each tap's pairs are cut into equal *splits*, each with its own
    programs and its own float32 sums ("split-K"). Unlike atomics, adding those up afterwards has a fixed order.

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
    wanted_splits = max(1, _PROGRAMS // (taps * in_tiles * out_tiles))
    splits = min(wanted_splits, blocks(rows, _LEAST_ROWS_IN_A_SPLIT))

    partial_sums = features.new_empty(splits, taps, c_in, c_out, dtype=torch.float32)
    grid = (splits * taps, in_tiles, out_tiles)
    inputs = (features.contiguous(), gradient.contiguous(), *pairs_of(table))
    constants = (taps, c_in, c_out, tile.m, tile.n, tile.k, precision)
    _weight_gradient(grid, *inputs, partial_sums, rows, splits, *constants, **tile.options)
    return partial_sums.sum(0).to(features.dtype)


@Kernel
def _convolve(
    features: tl.tensor,  # [input rows, C_IN]
    weight: tl.tensor,  # [TAPS, C_IN, C_OUT]
    order: tl.tensor,  # this and the next three are the `Visits`
    counts: tl.tensor,
    taps: tl.tensor,
    input_rows: tl.tensor,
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
    """One program computes `[M, N]` of the output: M rows that follow each other in `order`, and N channels."""
    total = _tile_sums(features, weight, counts, taps, input_rows, TAPS, C_IN, C_OUT, M, N, K, PRECISION)
    _store_tile(total, order, output, rows, C_OUT, M, N)


@Kernel
def _convolve_and_normalise(
    features: tl.tensor,  # up to PRECISION, these are the arguments of `_convolve`
    weight: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    taps: tl.tensor,
    input_rows: tl.tensor,
    output: tl.tensor,
    rows: tl.int64,
    TAPS: tl.constexpr,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
    bias: tl.tensor,  # [C_OUT], or None
    mean: tl.tensor,  # [C_OUT], as are the next three
    variance: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    epsilon: tl.float32,
    RELU: tl.constexpr,
) -> None:
    """As `_convolve`. Each program folds the BatchNorm for its N channels, which is cheaper than a launch for that."""
    total = _tile_sums(features, weight, counts, taps, input_rows, TAPS, C_IN, C_OUT, M, N, K, PRECISION)

    channel = block(1, N)
    is_channel = channel < C_OUT
    centre = tl.load(mean + channel, mask=is_channel, other=0)
    if bias is not None:
        centre -= tl.load(bias + channel, mask=is_channel, other=0)
    deviation = tl.sqrt(tl.load(variance + channel, mask=is_channel, other=1) + epsilon)
    factor = tl.load(scale + channel, mask=is_channel, other=0) / deviation
    offset = tl.load(shift + channel, mask=is_channel, other=0) - centre * factor
    total = total * factor[None, :] + offset[None, :]
    if RELU:
        total = tl.where(total < 0, 0, total)  # `tl.maximum` would hide a NaN
    _store_tile(total, order, output, rows, C_OUT, M, N)


@triton.jit
def _tile_sums(
    features: tl.tensor,
    weight: tl.tensor,
    counts: tl.tensor,
    taps: tl.tensor,
    input_rows: tl.tensor,
    TAPS: tl.constexpr,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """This program's `[M, N]` float32 sums.

    Each step takes K input channels of one visit, and multiplies `[M, K]` gathered features by `[K, N]` weights. The
    sums stay in registers through all the taps, so nothing is scattered and added.
    """
    tile = program(0)
    out_channel = block(1, N)
    STEPS_IN_A_VISIT: tl.constexpr = (C_IN + K - 1) // K
    steps = tl.load(counts + tile).to(tl.int64) * STEPS_IN_A_VISIT

    total = tl.zeros((M, N), tl.float32)
    for step in range(steps):
        visit = tile * TAPS + step // STEPS_IN_A_VISIT
        in_channel = step % STEPS_IN_A_VISIT * K + tl.arange(0, K).to(tl.int64)
        tap = tl.load(taps + visit).to(tl.int64)
        input_row = tl.load(input_rows + visit * M + tl.arange(0, M)).to(tl.int64)

        # A row that lacks the tap reads as zeros.
        feature_mask = (input_row >= 0)[:, None] & (in_channel < C_IN)[None, :]
        feature_pointers = features + input_row[:, None] * C_IN + in_channel[None, :]
        feature_tile = tl.load(feature_pointers, mask=feature_mask, other=0)

        weight_mask = (in_channel < C_IN)[:, None] & (out_channel < C_OUT)[None, :]
        weight_pointers = weight + (tap * C_IN + in_channel)[:, None] * C_OUT + out_channel[None, :]
        weight_tile = tl.load(weight_pointers, mask=weight_mask, other=0)

        total = tl.dot(feature_tile, weight_tile, total, input_precision=PRECISION)
    return total


@triton.jit
def _store_tile(
    total: tl.tensor,
    order: tl.tensor,
    output: tl.tensor,
    rows: tl.int64,
    C_OUT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Writes this program's `[M, N]` sums to the rows that they belong to."""
    place = block(0, M)
    out_channel = block(1, N)
    is_row = place < rows
    row = tl.load(order + place, mask=is_row, other=0)
    output_mask = is_row[:, None] & (out_channel < C_OUT)[None, :]
    output_pointers = output + row[:, None] * C_OUT + out_channel[None, :]
    tl.store(output_pointers, total.to(output.dtype.element_ty), mask=output_mask)


@Kernel
def _weight_gradient(
    features: tl.tensor,  # [input rows, C_IN]
    gradient: tl.tensor,  # [rows, C_OUT]
    counts: tl.tensor,  # this and the next two are the `Pairs`
    input_rows: tl.tensor,
    output_rows: tl.tensor,
    partial_sums: tl.tensor,  # out: [splits, TAPS, C_IN, C_OUT]
    rows: tl.int64,
    splits: tl.int64,
    TAPS: tl.constexpr,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program sums the outer products of one split of one tap's pairs, for M input and N output channels.

    For K pairs at a time it gathers `[M, K]` features and `[K, N]` gradients, whose product is the sum of those K outer
    products. The features are read transposed, since Triton would not load them ahead of a `tl.trans`.
    """
    split = program(0) // TAPS
    tap = program(0) % TAPS
    in_channel = block(1, M)
    out_channel = block(2, N)
    pair_count = tl.load(counts + tap)
    split_length = tl.cdiv(pair_count, splits * K) * K
    start = split * split_length
    end = tl.minimum(start + split_length, pair_count)

    total = tl.zeros((M, N), tl.float32)
    for first_pair in range(start, end, K):
        pair = tl.arange(0, K).to(tl.int64) + first_pair
        input_row = tl.load(input_rows + tap * rows + pair, mask=pair < end, other=0).to(tl.int64)
        output_row = tl.load(output_rows + tap * rows + pair, mask=pair < end, other=0).to(tl.int64)
        is_pair = pair < end

        feature_pointers = features + in_channel[:, None] + input_row[None, :] * C_IN
        feature_tile = tl.load(feature_pointers, mask=(in_channel < C_IN)[:, None] & is_pair[None, :], other=0)

        gradient_pointers = gradient + output_row[:, None] * C_OUT + out_channel[None, :]
        gradient_tile = tl.load(gradient_pointers, mask=is_pair[:, None] & (out_channel < C_OUT)[None, :], other=0)

        total = tl.dot(feature_tile, gradient_tile, total, input_precision=PRECISION)

    sum_mask = (in_channel < C_IN)[:, None] & (out_channel < C_OUT)[None, :]
    sum_pointers = partial_sums + (program(0) * C_IN + in_channel)[:, None] * C_OUT + out_channel[None, :]
    tl.store(sum_pointers, total, mask=sum_mask)
