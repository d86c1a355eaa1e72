"""The passes of a fused BatchNorm and ReLU over float32 features `[N, C]`.

`affine: [4, C]` holds each channel's mean, its scale (the weight over the standard deviation), its bias and its
cut-off. A value up to the cut-off becomes zero. So 0 makes a ReLU, and NaN, which compares with nothing, makes none.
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
    mean, scale, bias, _ = affine
    return _through_relu(features, affine, (features - mean) * scale + bias)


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
    mean, scale, _, _ = affine
    constant, slope = correction
    direct = _through_relu(features, affine, gradient) * scale
    return direct - counts[:, None] * (constant + slope * (features - mean))


def _through_relu(features: Tensor, affine: Tensor, values: Tensor) -> Tensor:
    mean, scale, bias, cut_off = affine
    return values.masked_fill((features - mean) * scale + bias <= cut_off, 0)
