"""The passes of a fused BatchNorm and ReLU over float32 features `[N, C]`.

`affine: [3, C]` holds each channel's mean, its scale (the weight over the standard deviation) and its bias.
"""

import torch
from torch import Tensor


def power_sums(features: Tensor, counts: Tensor) -> Tensor:
    """`[2, C]` float64: each channel's sum and its sum of squares, where a row counts `counts: [N]` times."""
    values = features.double()
    weighted = counts[:, None] * values
    return torch.stack([weighted.sum(0), (weighted * values).sum(0)])


def norm_relu(features: Tensor, affine: Tensor) -> Tensor:
    """`[N, C]`: the output."""
    mean, scale, bias = affine
    return ((features - mean) * scale + bias).relu()


def norm_relu_sums(features: Tensor, affine: Tensor, gradient: Tensor) -> Tensor:
    """`[2, C]`: the gradients for the bias and for the scale, from that for the output."""
    passed = _through_relu(features, affine, gradient)
    centred = features - affine[0]
    return torch.stack([passed.sum(0), (passed * centred).sum(0)])


def norm_relu_gradient(
    features: Tensor, affine: Tensor, gradient: Tensor, counts: Tensor, correction: Tensor
) -> Tensor:
    """`[N, C]`: the gradient for the features.

    A feature also moves the batch's mean and variance. That part of its gradient is linear in the centred feature, and
    `correction: [2, C]` has the constant and the slope.
    """
    mean, scale, _ = affine
    constant, slope = correction
    direct = _through_relu(features, affine, gradient) * scale
    return direct - counts[:, None] * (constant + slope * (features - mean))


def _through_relu(features: Tensor, affine: Tensor, gradient: Tensor) -> Tensor:
    return gradient.masked_fill(norm_relu(features, affine) <= 0, 0)
