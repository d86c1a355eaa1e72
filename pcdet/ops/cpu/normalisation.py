"""The passes of a fused BatchNorm and ReLU. The reference describes their arguments, which must be contiguous.

Each tile of rows has its own sums, so the bits do not depend on the number of threads. Rows are counted in unsigned
integers, which numba does not test for being negative.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pcdet.jit import kernel
from pcdet.ops.cpu.memory import empty_rows
from pcdet.ops.cpu.threads import ceil_div, in_pieces
from pcdet.structures.geometry import Array

_TILE = 1024  # rows


def power_sums(features: Tensor, counts: Tensor) -> Tensor:
    """`[2, C]` float64: each channel's sum and its sum of squares."""
    return _sum_over_tiles(_add_powers, torch.float64, features, counts)


def norm_relu(features: Tensor, affine: Tensor) -> Tensor:
    """`[N, C]`: the output."""
    return _map_rows(_norm_relu, features, affine)


def norm_relu_sums(features: Tensor, affine: Tensor, gradient: Tensor) -> Tensor:
    """`[2, C]`: the gradients for the bias and for the scale."""
    return _sum_over_tiles(_add_gradients, torch.float32, features, affine, gradient).float()


def norm_relu_gradient(
    features: Tensor, affine: Tensor, gradient: Tensor, counts: Tensor, correction: Tensor
) -> Tensor:
    """`[N, C]`: the gradient for the features."""
    return _map_rows(_norm_relu_gradient, features, affine, gradient, counts, correction)


def _sum_over_tiles(function: Callable[..., None], dtype: torch.dtype, features: Tensor, *others: Tensor) -> Tensor:
    """Runs a kernel that adds to its tile's sums `[2, C]` in `dtype`, and adds up the tiles in float64."""
    sums = features.new_zeros(ceil_div(len(features), _TILE), 2, features.shape[1], dtype=dtype)
    _run_over_rows(function, features, *others, sums)
    return sums.sum(0, dtype=torch.float64)


def _map_rows(function: Callable[..., None], features: Tensor, *others: Tensor) -> Tensor:
    """Runs a kernel that writes one row for each row of the features."""
    output = empty_rows(len(features), features.shape[1], features.dtype)
    _run_over_rows(function, features, *others, output)
    return output


def _run_over_rows(function: Callable[..., None], *tensors: Tensor) -> None:
    arrays = [tensor.detach().numpy() for tensor in tensors]
    in_pieces(function, len(arrays[0]), _TILE, *arrays)


@kernel
def _add_powers(start: int, stop: int, features: Array, counts: Array, sums: Array) -> None:
    for row in range(np.uint64(start), np.uint64(stop)):
        tile = row // np.uint64(_TILE)
        count = np.float64(counts[row])
        for channel in range(features.shape[1]):
            value = np.float64(features[row, channel])
            sums[tile, 0, channel] += count * value
            sums[tile, 1, channel] += count * value * value


@kernel
def _if_active(activation: float, cut_off: float, value: float) -> float | np.float32:
    """`value` where a ReLU lets `activation` through, and otherwise 0. A NaN is let through."""
    if activation <= cut_off:
        return np.float32(0)
    return value


@kernel
def _norm_relu(start: int, stop: int, features: Array, affine: Array, output: Array) -> None:
    mean = affine[0]
    scale = affine[1]
    bias = affine[2]
    cut_off = affine[3]
    for row in range(np.uint64(start), np.uint64(stop)):
        for channel in range(features.shape[1]):
            value = (features[row, channel] - mean[channel]) * scale[channel] + bias[channel]
            output[row, channel] = _if_active(value, cut_off[channel], value)


@kernel
def _add_gradients(start: int, stop: int, features: Array, affine: Array, gradient: Array, sums: Array) -> None:
    mean = affine[0]
    scale = affine[1]
    bias = affine[2]
    cut_off = affine[3]
    for row in range(np.uint64(start), np.uint64(stop)):
        tile = row // np.uint64(_TILE)
        for channel in range(features.shape[1]):
            centred = features[row, channel] - mean[channel]
            passed = _if_active(centred * scale[channel] + bias[channel], cut_off[channel], gradient[row, channel])
            sums[tile, 0, channel] += passed
            sums[tile, 1, channel] += passed * centred


@kernel
def _norm_relu_gradient(
    start: int,
    stop: int,
    features: Array,
    affine: Array,
    gradient: Array,
    counts: Array,
    correction: Array,
    output: Array,
) -> None:
    mean = affine[0]
    scale = affine[1]
    bias = affine[2]
    cut_off = affine[3]
    constant = correction[0]
    slope = correction[1]
    for row in range(np.uint64(start), np.uint64(stop)):
        count = counts[row]
        for channel in range(features.shape[1]):
            centred = features[row, channel] - mean[channel]
            passed = _if_active(centred * scale[channel] + bias[channel], cut_off[channel], gradient[row, channel])
            output[row, channel] = passed * scale[channel] - count * (constant[channel] + slope[channel] * centred)
