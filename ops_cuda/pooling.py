"""Max pooling. Its gradient gathers over the transposed table, so overlapping windows need no atomics."""

import torch
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks

_ROWS, _CHANNELS = 32, 32


def max_pool(features: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The maxima `[M, C]`, and the int32 tap that gave each."""
    (rows, taps), channels = table.shape, features.shape[1]
    maxima, winners = features.new_empty(rows, channels), features.new_empty(rows, channels, dtype=torch.int32)
    grid = blocks(rows, _ROWS), blocks(channels, _CHANNELS)
    _pool(grid, features.contiguous(), table.contiguous(), maxima, winners, rows, taps, channels, _ROWS, _CHANNELS)
    return maxima, winners


def max_pool_gradient(gradient: Tensor, winners: Tensor, transposed: Tensor) -> Tensor:
    (rows, taps), channels = transposed.shape, gradient.shape[1]
    result = gradient.new_empty(rows, channels)
    grid, operands = (blocks(rows, _ROWS), blocks(channels, _CHANNELS)), (gradient, winners, transposed)
    _unpool(grid, *(tensor.contiguous() for tensor in operands), result, rows, taps, channels, _ROWS, _CHANNELS)
    return result


@Kernel
def _pool(
    x: tl.tensor, table: tl.tensor, maxima: tl.tensor, winners: tl.tensor, rows: tl.int64,
    TAPS: tl.constexpr, C: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = block(0, M)[:, None], block(1, N)[None, :]
    best, winner = tl.zeros((M, N), tl.float32), tl.full((M, N), -1, tl.int32)
    for tap in range(TAPS):
        source = tl.load(table + row * TAPS + tap, mask=row < rows, other=-1).to(tl.int64)
        value = tl.load(x + source * C + channel, mask=(source >= 0) & (channel < C), other=0).to(tl.float32)
        better = (source >= 0) & ((winner < 0) | (value > best) | (value != value))  # a NaN must show
        best, winner = tl.where(better, value, best), tl.where(better, tap, winner)
    tl.store(maxima + row * C + channel, best.to(maxima.dtype.element_ty), mask=(row < rows) & (channel < C))
    tl.store(winners + row * C + channel, winner, mask=(row < rows) & (channel < C))


@Kernel
def _unpool(
    gradient: tl.tensor, winners: tl.tensor, transposed: tl.tensor, result: tl.tensor, rows: tl.int64,
    TAPS: tl.constexpr, C: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = block(0, M)[:, None], block(1, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for tap in range(TAPS):
        target = tl.load(transposed + row * TAPS + tap, mask=row < rows, other=-1).to(tl.int64)
        won = tl.load(winners + target * C + channel, mask=(target >= 0) & (channel < C), other=-1) == tap
        total += tl.load(gradient + target * C + channel, mask=won, other=0).to(tl.float32)
    tl.store(result + row * C + channel, total.to(result.dtype.element_ty), mask=(row < rows) & (channel < C))
