"""Splatting: the sum of pixels' weighted features in the cells along their rays (see `pcdet.ops.splatting`).

An *entry* is one depth of one pixel. Its number is pixel * D + depth.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_cuda.launch import Kernel, block, blocks, program

_ENTRIES = 16  # for one step of `_splat`; most cells have about that many
_CHANNELS = 32
_GRADIENT_TILE = 1024  # pixels times channels, for one program of `_unsplat`


def splat(features: Tensor, weights: Tensor, cells: Tensor, count: int) -> Tensor:
    """Sums each cell's entries. They are sorted by their cell first, since atomic additions have no fixed order.

    Reference: `pcdet.ops.reference.splatting.splat`.

    Args:
        features: `[P, C]` float32.
        weights: `[P, D]` float32.
        cells: `[P, D]` int32, from 0 to `count` - 1. Entries with -1 are left out.
        count: The number of cells.

    Returns:
        `[count, C]`.
    """
    sorted_cells, order = cells.flatten().sort(stable=True)
    run_starts = torch.searchsorted(sorted_cells, torch.arange(count + 1, dtype=torch.int32, device=cells.device))
    channels = features.shape[1]
    sums = features.new_empty(count, channels)
    inputs = (features.contiguous(), weights.contiguous(), order, run_starts)
    _splat((count, blocks(channels, _CHANNELS)), sums, *inputs, cells.shape[1], channels, _ENTRIES, _CHANNELS)
    return sums


def splat_gradient(gradient: Tensor, features: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Lets each pixel gather the gradients of the cells along its ray.

    Reference: `pcdet.ops.reference.splatting.splat_gradient`.

    Args:
        gradient: `[count, C]`, for the sums.
        features: `[P, C]`.
        weights: `[P, D]`.
        cells: `[P, D]` int32.

    Returns:
        The gradients of the features and of the weights.
    """
    pixels, channels = features.shape
    feature_gradient = features.new_empty(features.shape)
    weight_gradient = weights.new_empty(weights.shape)
    lanes = triton.next_power_of_2(channels)
    rows = max(1, _GRADIENT_TILE // lanes)
    inputs = (gradient.contiguous(), features.contiguous(), weights.contiguous(), cells.contiguous())
    sizes = (pixels, cells.shape[1], channels, rows, lanes)
    _unsplat((blocks(pixels, rows),), feature_gradient, weight_gradient, *inputs, *sizes)
    return feature_gradient, weight_gradient


@Kernel
def _splat(
    sums: tl.tensor,  # out: [cells, C]
    features: tl.tensor,  # [pixels, C]
    weights: tl.tensor,  # [entries]
    order: tl.tensor,  # [entries]: the entries, sorted by their cells
    run_starts: tl.tensor,  # [cells + 1]: where each cell's entries begin in `order`
    D: tl.constexpr,
    C: tl.constexpr,
    ENTRIES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program sums `CHANNELS` channels of one cell, `ENTRIES` entries at a time."""
    cell = program(0)
    channel = block(1, CHANNELS)
    first = tl.load(run_starts + cell)
    end = tl.load(run_starts + cell + 1)
    total = tl.zeros((ENTRIES, CHANNELS), tl.float32)
    for start in range(first, end, ENTRIES):
        place = (tl.arange(0, ENTRIES).to(tl.int64) + start)[:, None]
        entry = tl.load(order + place, mask=place < end, other=0)
        weight = tl.load(weights + entry, mask=place < end, other=0)
        is_read = (place < end) & (channel[None, :] < C)
        total += weight * tl.load(features + entry // D * C + channel[None, :], mask=is_read, other=0)
    tl.store(sums + cell * C + channel, tl.sum(total, axis=0), mask=channel < C)


@Kernel
def _unsplat(
    feature_gradient: tl.tensor,  # out: [pixels, C]
    weight_gradient: tl.tensor,  # out: [pixels, D]
    gradient: tl.tensor,  # [cells, C]
    features: tl.tensor,  # [pixels, C]
    weights: tl.tensor,  # [pixels, D]
    cells: tl.tensor,  # [pixels, D]
    pixels: tl.int64,
    D: tl.constexpr,
    C: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program holds all channels of `PIXELS` pixels, and walks along their rays."""
    pixel = block(0, PIXELS)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    in_tile = (pixel < pixels) & (channel < C)
    feature = tl.load(features + pixel * C + channel, mask=in_tile, other=0)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for depth in range(D):
        entry = pixel * D + depth
        cell = tl.load(cells + entry, mask=pixel < pixels, other=-1).to(tl.int64)
        at_cell = tl.load(gradient + cell * C + channel, mask=(cell >= 0) & (channel < C), other=0)
        total += at_cell * tl.load(weights + entry, mask=pixel < pixels, other=0)
        tl.store(weight_gradient + entry, tl.sum(at_cell * feature, axis=1)[:, None], mask=pixel < pixels)
    tl.store(feature_gradient + pixel * C + channel, total, mask=in_tile)
