"""Makes a second derivative through a kernel an error.

torch's `once_differentiable` notices one only if the arriving gradient needs a gradient itself, and only in a plain
`backward()`. Otherwise the kernel's share of it, as in a gradient penalty, would silently be left out.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Backward = Callable[..., tuple[Tensor | None, ...]]


def first_derivative_only(backward: Backward) -> Backward:
    """Decorates the `backward` of a `Function`, which must have saved every input that its result depends on."""

    @functools.wraps(backward)
    def guarded(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():  # it is on only with `create_graph`
            return backward(ctx, gradient)
        with torch.no_grad():
            results = backward(ctx, gradient)
        sources = [tensor for tensor in (gradient, *ctx.saved_tensors) if tensor is not None and tensor.requires_grad]
        return tuple(_tied_to(sources, result) for result in results)

    return guarded


def _tied_to(sources: list[Tensor], result: Tensor | None) -> Tensor | None:
    if result is None:
        return None
    return _Refusal.apply(result, *sources)


class _Refusal(torch.autograd.Function):
    """Passes a gradient on, and stands in the graph between it and all that it was computed from."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise NotImplementedError("pcdet's sparse and grouping operators have no second derivative")
