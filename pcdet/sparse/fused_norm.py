"""Does the work of torch's layers without calling them, where there is a faster way and nobody can tell."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcdet.ops.backend import backend_name
from pcdet.ops.normalisation import NormRelu, moments


def suits_cpu_kernels(x: Tensor) -> bool:
    """Plain float32 on the `cpu` backend, and no tracer that would miss what a kernel does."""
    plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and backend_name(x.device) == "cpu"


def is_hooked(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks)


def can_fuse(norm: Any, activation: Any) -> bool:
    """An ordinary BatchNorm and a ReLU: no subclass, no hook and no unusual option."""
    if type(norm) not in (nn.BatchNorm1d, nn.BatchNorm2d) or type(activation) is not nn.ReLU:
        return False
    ordinary = norm.affine and norm.track_running_stats and norm.momentum is not None
    return ordinary and norm.weight.dtype == torch.float32 and not (is_hooked(norm) or is_hooked(activation))


def norm_relu(norm: Any, features: Tensor, counts: Tensor | None = None) -> Tensor:
    """`norm(features).relu()` for `[N, C]`, where `counts: [N]` says how many equal rows each stands for."""
    if features.shape[1] != norm.num_features:  # the kernels check no bounds
        raise RuntimeError(f"running_mean should contain {features.shape[1]} elements, not {norm.num_features}")
    mean, variance = norm.running_mean, norm.running_var
    counts = features.new_ones(len(features)) if counts is None else counts
    if (total := float(counts.sum())) < 2:  # too few for a variance: the layer's own rules apply
        return norm(features if isinstance(norm, nn.BatchNorm1d) else features[..., None, None]).flatten(1).relu()
    if norm.training:
        mean, variance = moments(features, counts)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (total / (total - 1)), norm.momentum)
        norm.num_batches_tracked += 1
    deviation = (variance + norm.eps).sqrt()
    return NormRelu.apply(features, norm.weight, norm.bias, mean, deviation, counts if norm.training else None)


def side_by_side(layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    """Each layer's output. Pointwise convolutions become one, which reads `x` once and has one gradient for it."""
    if not all(type(own) is nn.Conv2d and _is_pointwise(own) and not is_hooked(own) for own in layers):
        return [layer(x) for layer in layers]
    weight, bias = torch.cat([own.weight for own in layers]), torch.cat([own.bias for own in layers])
    return functional.conv2d(x, weight, bias).split([len(own.bias) for own in layers], dim=1)


def _is_pointwise(conv: nn.Conv2d) -> bool:
    return conv.bias is not None and (conv.kernel_size, conv.stride, conv.padding, conv.groups) == (
        (1, 1),
        (1, 1),
        (0, 0),
        1,
    )
