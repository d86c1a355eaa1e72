"""Sparse convolution as one gather and one matrix product for each tap."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def convolve(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """`[N, in]`, `[taps, in, out]`, `[M, taps]` -> `[M, out]`: the sum of each tap's row times its matrix."""
    padded = _with_zero_row(features)
    output = padded.new_zeros(table.shape[0], weight.shape[2])
    for rows, matrix in zip(table.unbind(1), weight.to(padded.dtype), strict=True):
        output.addmm_(padded[rows], matrix)
    return output.to(features.dtype)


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
    """`convolve`, then a bias, a BatchNorm with fixed statistics, and a ReLU if `relu`. It is rounded once, at the end.

    `bias`, the BatchNorm's `mean` and `variance`, and its weight and bias, `scale` and `shift`, are each `[out]`.
    """
    output = convolve(features.to(mean.dtype), weight, table)
    if bias is not None:
        output += bias
    output = (output - mean) / (variance + epsilon).sqrt() * scale + shift
    if relu:
        output = output.relu()
    return output.to(features.dtype)


def weight_gradient(features: Tensor, gradient: Tensor, table: Tensor) -> Tensor:
    """`[N, in]`, `[M, out]`, `[M, taps]` -> `[taps, in, out]`: for each tap, the sum of its pairs' outer products."""
    padded = _with_zero_row(features)
    gradient = gradient.to(padded.dtype)
    per_tap = [padded[rows].T @ gradient for rows in table.unbind(1)]
    return torch.stack(per_tap).to(features.dtype)


def _with_zero_row(features: Tensor) -> Tensor:
    """Row -1 reads as zeros. Half precision is widened, so that sums are kept in float32."""
    return pad(features, (0, 0, 0, 1)).to(torch.promote_types(features.dtype, torch.float32))
