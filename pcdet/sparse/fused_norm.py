"""Runs a BatchNorm and the ReLU after it as one operator, which is faster on the CPU.

It is also more exact. torch adds up the rows one by one in float32, which a deep network turns into errors of 0.5%.

The two layers stay in the model with their parameters and statistics, but they are not called. So this is done only
where nobody can tell: `can_fuse` asks that of the layers, and `suits_cpu_kernels` of their input.
"""

from typing import Any

import torch
from torch import Tensor, nn

from pcdet.ops.backend import backend_name
from pcdet.ops.normalisation import NormRelu, moments


def suits_cpu_kernels(x: Tensor) -> bool:
    """Whether `x` is plain float32 on the `cpu` backend, with no autocast and no tracer."""
    if type(x) is not Tensor or not x.is_cpu or x.dtype != torch.float32:
        return False
    if torch.is_autocast_enabled("cpu"):
        return False
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # they would miss what a kernel does
        return False
    return backend_name(x.device) == "cpu"


def is_hooked(module: nn.Module) -> bool:
    """Whether the module has a forward or backward hook, which runs only if the module is really called."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(hooks)


def can_fuse(norm: Any, activation: Any) -> bool:
    """Whether these are an ordinary BatchNorm and an ordinary ReLU."""
    return is_ordinary_norm(norm) and is_ordinary_relu(activation)


def is_ordinary_norm(norm: Any) -> bool:
    """Whether this is a float32 BatchNorm with no subclass, no hook and no unusual option."""
    if type(norm) not in (nn.BatchNorm1d, nn.BatchNorm2d) or is_hooked(norm):
        return False
    if not norm.affine or not norm.track_running_stats or norm.momentum is None:
        return False
    return norm.weight.dtype == torch.float32


def is_ordinary_relu(activation: Any) -> bool:
    """Whether this is a ReLU with no subclass and no hook."""
    return type(activation) is nn.ReLU and not is_hooked(activation)


def normalised_rows(norm: nn.Module, features: Tensor, relu: bool) -> Tensor:
    """`norm(features)` for `[N, C]`, with a ReLU after it if `relu`. It is fused where that is possible."""
    if is_ordinary_norm(norm) and suits_cpu_kernels(features):
        return norm_relu(norm, features, relu=relu)
    features = norm(features)
    return features.relu() if relu else features


def norm_relu(norm: Any, features: Tensor, counts: Tensor | None = None, relu: bool = True) -> Tensor:
    """`norm(features).relu()` in one step. In training it updates the running statistics, as the layer would.

    Args:
        norm: A BatchNorm that `can_fuse` accepts.
        features: float32 `[N, C]`.
        counts: float32 `[N]`: how many equal rows each row stands for in the statistics. One each, if None.
        relu: Whether the ReLU is applied.

    Returns:
        `[N, C]`.
    """
    if features.shape[1] != norm.num_features:  # the kernels check no bounds
        raise RuntimeError(f"running_mean should contain {features.shape[1]} elements, not {norm.num_features}")
    if counts is None:
        counts = features.new_ones(len(features))
    total = float(counts.sum())
    if total < 2:  # too few for a variance: the layer's own rules apply
        features = _unfused(norm, features)
        return features.relu() if relu else features

    if norm.training:
        mean, variance = moments(features, counts)
        _update_running_statistics(norm, mean, variance, total)
    else:
        mean = norm.running_mean
        variance = norm.running_var
        counts = None  # the statistics are constants, and no gradient flows through them
    deviation = (variance + norm.eps).sqrt()
    return NormRelu.apply(features, norm.weight, norm.bias, mean, deviation, counts, relu)


def _unfused(norm: nn.Module, features: Tensor) -> Tensor:
    if not isinstance(norm, nn.BatchNorm1d):
        features = features[..., None, None]  # each row as an image of one pixel
    return norm(features).flatten(1)


def _update_running_statistics(norm: Any, mean: Tensor, variance: Tensor, total: float) -> None:
    """As torch does: a batch is normalised with its biased variance, but the unbiased one is remembered."""
    unbiased_variance = variance * (total / (total - 1))
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(unbiased_variance, norm.momentum)
    norm.num_batches_tracked += 1
