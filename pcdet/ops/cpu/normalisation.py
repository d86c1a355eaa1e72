"""BatchNorm and ReLU as one operator, in five passes over the features where torch's two take twelve.

A row may stand for `counts` equal ones, and its gradient then for the sum of theirs. Each tile has its own sums, so
the bits do not depend on the number of threads.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pcdet.ops.cpu.jit import kernel
from pcdet.ops.cpu.memory import empty_rows
from pcdet.ops.cpu.threads import in_pieces
from pcdet.structures.geometry import Array

_TILE = 1024  # rows


def moments(features: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel, without a gradient. All is float32."""
    sums = _per_tile(_add_powers, torch.float64, features.detach().contiguous(), counts) / counts.sum(
        dtype=torch.float64
    )
    return sums[0].float(), (sums[1] - sums[0] ** 2).clamp(min=0).float()


class NormRelu(torch.autograd.Function):
    """relu((features - mean) / deviation * weight + bias). With `counts`, the statistics are the features' own."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, deviation: Tensor, counts: Tensor | None
    ) -> Tensor:
        features, affine = features.contiguous(), torch.stack([mean, weight / deviation, bias])
        ctx.save_for_backward(features, affine, deviation, counts)
        return _per_row(_apply, features, affine)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, affine, deviation, counts), gradient = ctx.saved_tensors, gradient.contiguous()
        for_bias, along = _per_tile(_add_gradients, torch.float32, features, affine, gradient).float()
        if counts is None:
            counts, pull = features.new_zeros(len(features)), features.new_zeros(2, len(deviation))
        else:  # through the mean, and through the variance
            pull = torch.stack([for_bias, along / deviation**2]) * affine[1] / counts.sum()
        for_features = _per_row(_pass_back, features, affine, gradient, counts, pull)
        return for_features, along / deviation, for_bias, None, None, None


def _per_tile(function: Any, dtype: torch.dtype, x: Tensor, *more: Tensor) -> Tensor:
    """`[2, C]` float64."""
    sums = x.new_zeros(-(-len(x) // _TILE), 2, x.shape[1], dtype=dtype)
    in_pieces(function, len(x), _TILE, *(own.detach().numpy() for own in (x, *more, sums)))
    return sums.sum(0, dtype=torch.float64)


def _per_row(function: Any, x: Tensor, *more: Tensor) -> Tensor:
    output = empty_rows(len(x), x.shape[1], x.dtype)
    in_pieces(function, len(x), _TILE, *(own.detach().numpy() for own in (x, *more, output)))
    return output


@kernel
def _add_powers(start: int, stop: int, x: Array, counts: Array, sums: Array) -> None:
    for row in range(np.uint64(start), np.uint64(stop)):
        tile, count = row // np.uint64(_TILE), np.float64(counts[row])
        for c in range(x.shape[1]):
            value = np.float64(x[row, c])
            sums[tile, 0, c] += count * value
            sums[tile, 1, c] += count * value * value


@kernel
def _apply(start: int, stop: int, x: Array, affine: Array, output: Array) -> None:
    mean, scale, bias = affine[0], affine[1], affine[2]
    for row in range(np.uint64(start), np.uint64(stop)):
        for c in range(x.shape[1]):
            value = (x[row, c] - mean[c]) * scale[c] + bias[c]
            output[row, c] = np.float32(0) if value <= 0 else value  # a NaN passes


@kernel
def _add_gradients(start: int, stop: int, x: Array, affine: Array, gradient: Array, sums: Array) -> None:
    mean, scale, bias = affine[0], affine[1], affine[2]
    for row in range(np.uint64(start), np.uint64(stop)):
        tile = row // np.uint64(_TILE)
        for c in range(x.shape[1]):
            centred, given = x[row, c] - mean[c], gradient[row, c]
            passed = np.float32(0) if centred * scale[c] + bias[c] <= 0 else given
            sums[tile, 0, c] += passed
            sums[tile, 1, c] += passed * centred


@kernel
def _pass_back(
    start: int, stop: int, x: Array, affine: Array, gradient: Array, counts: Array, pull: Array, output: Array
) -> None:
    mean, scale, bias, constant, slope = affine[0], affine[1], affine[2], pull[0], pull[1]
    for row in range(np.uint64(start), np.uint64(stop)):
        count = counts[row]
        for c in range(x.shape[1]):
            centred, given = x[row, c] - mean[c], gradient[row, c]
            passed = np.float32(0) if centred * scale[c] + bias[c] <= 0 else given
            output[row, c] = passed * scale[c] - count * (constant[c] + slope[c] * centred)
