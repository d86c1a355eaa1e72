"""Runs several pointwise convolutions of one map as a single convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcdet.sparse.fused_norm import is_hooked


def side_by_side(layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    """Run several layers on the same map.

    Plain 1x1 convolutions become one, which reads the large map once and has one gradient for it. If any layer is
    something else, or has a hook, all are called as usual.

    Args:
        layers: Modules that each take `x`.
        x: `[B, C, y, x]`.

    Returns:
        Each layer's output. For a 1x1 convolution, that is `[B, its output channels, y, x]`.
    """
    if not all(_is_plain_pointwise(layer) for layer in layers):
        return [layer(x) for layer in layers]
    weight = torch.cat([layer.weight for layer in layers])
    bias = torch.cat([layer.bias for layer in layers])
    widths = [len(layer.bias) for layer in layers]
    return functional.conv2d(x, weight, bias).split(widths, dim=1)


def _is_plain_pointwise(layer: nn.Module) -> bool:
    """Whether this is torch's 1x1 convolution with a bias, and no hook or other option."""
    if type(layer) is not nn.Conv2d or layer.bias is None or is_hooked(layer):
        return False
    return layer.kernel_size == (1, 1) and layer.stride == (1, 1) and layer.padding == (0, 0) and layer.groups == 1
