"""Runs several pointwise convolutions of one map as a single convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcdet.sparse.fused_norm import is_hooked


def side_by_side(layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    """Each layer's output for `x: [B, C, y, x]`.

    Plain 1x1 convolutions become one, which reads the large map once and has one gradient for it. If any layer is
    something else, or has a hook, all are called as usual.
    """
    if not all(_is_plain_pointwise(layer) for layer in layers):
        return [layer(x) for layer in layers]
    weight = torch.cat([layer.weight for layer in layers])
    bias = torch.cat([layer.bias for layer in layers])
    return functional.conv2d(x, weight, bias).split([len(layer.bias) for layer in layers], dim=1)


def _is_plain_pointwise(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or layer.bias is None or is_hooked(layer):
        return False
    return layer.kernel_size == (1, 1) and layer.stride == (1, 1) and layer.padding == (0, 0) and layer.groups == 1
