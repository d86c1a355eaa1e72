"""In inference on a GPU, runs a sparse convolution, its BatchNorm and a ReLU as one kernel.

That saves two launches, and two trips of the features through memory. As in `fused_norm`, the layers stay in the model
but are not called, so this is done only where nobody can tell.
"""

from typing import Any

import torch
from torch import Tensor, nn

from pcdet.ops.backend import serving_backend
from pcdet.ops.convolution import FixedNorm
from pcdet.sparse.conv import SparseConv2d, SparseConv3d, SubMConv2d, SubMConv3d
from pcdet.sparse.fused_norm import is_hooked, is_ordinary_norm, normalised_rows
from pcdet.sparse.tensor import SparseConvTensor

_FOLDABLE = (SubMConv2d, SubMConv3d, SparseConv2d, SparseConv3d)


def can_fold(conv: Any, norm: Any, x: SparseConvTensor) -> bool:
    """Whether `norm(conv(x))` needs no gradient, runs on the `cuda` backend, and has ordinary layers without hooks."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if type(conv) not in _FOLDABLE or is_hooked(conv) or conv._is_pointwise:
        return False
    if type(norm) is not nn.BatchNorm1d or not is_ordinary_norm(norm) or norm.training:
        return False
    if norm.num_features != conv.out_channels:  # the norm itself says what is wrong
        return False
    return serving_backend(x._features.device) == "cuda" and not conv._sites_of(x).has_duplicates


def folded(conv: Any, norm: Any, x: SparseConvTensor, relu: bool) -> SparseConvTensor:
    """The result of layers that `can_fold` accepts, with a ReLU after them if `relu`."""
    fixed = FixedNorm(norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps, relu)
    return conv._forward_with_norm(x, fixed)


def normalised_features(conv: nn.Module, norm: nn.Module, x: SparseConvTensor, relu: bool) -> Tensor:
    """`norm(conv(x).features)`, with a ReLU after it if `relu`. The layers are folded where that is possible."""
    if can_fold(conv, norm, x):
        return folded(conv, norm, x, relu).features
    return normalised_rows(norm, conv(x).features, relu)
