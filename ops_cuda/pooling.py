"""Sparse max pooling, over a neighbour table (see `pcdet.ops.window`).

Windows may overlap, so scattering the gradient from the outputs would need atomics. Instead each input gathers its
gradient over the transposed table.
"""

import torch
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks

# One program's tile. Channels lie side by side in memory, so each row of a tile is one coalesced access.
_ROWS = 32
_CHANNELS = 32


def max_pool(features: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Takes each channel's maximum over the taps of each output. The first wins a tie, and a NaN beats any number.

    Reference: `pcdet.ops.reference.pooling.max_pool`.

    Args:
        features: `[N, C]`.
        table: `[M, taps]` int32: the input row that each output and tap reads, or -1.

    Returns:
        The maxima `[M, C]`, and the int32 tap `[M, C]` that gave each. An output with no input has 0 and -1.
    """
    rows, taps = table.shape
    channels = features.shape[1]
    maxima = features.new_empty(rows, channels)
    winners = features.new_empty(rows, channels, dtype=torch.int32)
    grid = (blocks(rows, _ROWS), blocks(channels, _CHANNELS))
    _pool(grid, features.contiguous(), table.contiguous(), maxima, winners, rows, taps, channels, _ROWS, _CHANNELS)
    return maxima, winners


def max_pool_gradient(gradient: Tensor, winners: Tensor, transposed: Tensor) -> Tensor:
    """Gives each input the gradients of the outputs that it won.

    Reference: `pcdet.ops.reference.pooling.max_pool_gradient`.

    Args:
        gradient: `[M, C]`, for the maxima.
        winners: `[M, C]` int32, from `max_pool`.
        transposed: `[N, taps]` int32: the output row that reads each input through each tap, or -1.

    Returns:
        `[N, C]`: the gradient for the features.
    """
    rows, taps = transposed.shape
    channels = gradient.shape[1]
    input_gradient = gradient.new_empty(rows, channels)
    grid = (blocks(rows, _ROWS), blocks(channels, _CHANNELS))
    inputs = (gradient.contiguous(), winners.contiguous(), transposed.contiguous())
    _unpool(grid, *inputs, input_gradient, rows, taps, channels, _ROWS, _CHANNELS)
    return input_gradient


@Kernel
def _pool(
    features: tl.tensor,  # [input rows, C]
    table: tl.tensor,  # [rows, TAPS]
    maxima: tl.tensor,  # out: [rows, C]
    winners: tl.tensor,  # out: [rows, C]
    rows: tl.int64,
    TAPS: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program keeps the running maxima of a `[ROWS, CHANNELS]` tile of the output, and goes through the taps."""
    row = block(0, ROWS)[:, None]
    channel = block(1, CHANNELS)[None, :]
    best = tl.zeros((ROWS, CHANNELS), tl.float32)
    winner = tl.full((ROWS, CHANNELS), -1, tl.int32)
    for tap in range(TAPS):
        input_row = tl.load(table + row * TAPS + tap, mask=row < rows, other=-1).to(tl.int64)  # [ROWS, 1]
        is_present = input_row >= 0
        value = tl.load(features + input_row * C + channel, mask=is_present & (channel < C), other=0).to(tl.float32)
        # Only a NaN differs from itself. It must show in the output.
        is_better = is_present & ((winner < 0) | (value > best) | (value != value))
        best = tl.where(is_better, value, best)
        winner = tl.where(is_better, tap, winner)

    in_output = (row < rows) & (channel < C)
    tl.store(maxima + row * C + channel, best.to(maxima.dtype.element_ty), mask=in_output)
    tl.store(winners + row * C + channel, winner, mask=in_output)


@Kernel
def _unpool(
    gradient: tl.tensor,  # [output rows, C]
    winners: tl.tensor,  # [output rows, C]
    transposed: tl.tensor,  # [rows, TAPS]
    input_gradient: tl.tensor,  # out: [rows, C]
    rows: tl.int64,
    TAPS: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program sums a `[ROWS, CHANNELS]` tile of the input's gradient, in float32 and in the order of the taps."""
    row = block(0, ROWS)[:, None]
    channel = block(1, CHANNELS)[None, :]
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    for tap in range(TAPS):
        output_row = tl.load(transposed + row * TAPS + tap, mask=row < rows, other=-1).to(tl.int64)  # [ROWS, 1]
        winner = tl.load(winners + output_row * C + channel, mask=(output_row >= 0) & (channel < C), other=-1)
        has_won = winner == tap
        total += tl.load(gradient + output_row * C + channel, mask=has_won, other=0).to(tl.float32)

    pointers = input_gradient + row * C + channel
    tl.store(pointers, total.to(input_gradient.dtype.element_ty), mask=(row < rows) & (channel < C))
