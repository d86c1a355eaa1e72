"""Sparse convolution and pooling over neighbour tables (see `window` for their format)."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pcdet.ops.backend import backend_for
from pcdet.ops.window import Shape, Window


class Neighbours:
    """Which input row each tap of each output row reads. No tap reads one input row twice."""

    def __init__(self, table: Tensor, input_rows: int, symmetric: bool = False) -> None:
        self.table = table
        self.input_rows = input_rows
        self.symmetric = symmetric  # the table of the opposite direction is this one with its taps reversed

    @cached_property
    def transposed(self) -> "Neighbours":
        """The same pairs from the input's side: `[input row, tap] -> output row`."""
        return Neighbours(backend_for(self.table).transpose_table(self.table, self.input_rows), len(self.table))


def output_keys(keys: Tensor, shape: Shape, window: Window) -> Tensor:
    """The sorted keys of all outputs that read at least one of the sorted input `keys`."""
    return backend_for(keys).output_keys(keys, shape, window)


def neighbour_table(keys: Tensor, shape: Shape, out_keys: Tensor, out_shape: Shape, window: Window) -> Tensor:
    """The table between two sets of sorted, unique keys, by their positions."""
    return backend_for(keys).neighbour_table(keys, shape, out_keys, out_shape, window)


def sparse_convolution(features: Tensor, weight: Tensor, neighbours: Neighbours) -> Tensor:
    """`features: [N, in]`, `weight: [taps, in, out]` -> `[M, out]`, accumulated in float32 or better."""
    device = features.device.type
    if torch.is_autocast_enabled(device) and features.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        features, weight = features.to(dtype), weight.to(dtype)
    if features.dtype != weight.dtype or features.device != weight.device:
        raise TypeError(
            f"the features are {features.dtype} on {features.device}, "
            f"but the weights are {weight.dtype} on {weight.device}"
        )
    return _Convolution.apply(features, weight, neighbours)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, neighbours: Neighbours) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.neighbours, ctx.backend = neighbours, backend_for(features)
        return ctx.backend.convolve(features, weight, neighbours.table)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        features, weight = ctx.saved_tensors
        neighbours, for_features, for_weight = ctx.neighbours, None, None
        gradient = gradient.contiguous()
        if ctx.needs_input_grad[0] and neighbours.symmetric:
            for_features = ctx.backend.convolve(gradient, weight.flip(0).mT, neighbours.table)
        elif ctx.needs_input_grad[0]:
            for_features = ctx.backend.convolve(gradient, weight.mT, neighbours.transposed.table)
        if ctx.needs_input_grad[1]:
            for_weight = ctx.backend.weight_gradient(features, gradient, neighbours.table)
        return for_features, for_weight, None


def sparse_max_pool(features: Tensor, neighbours: Neighbours) -> Tensor:
    """`[N, C]` -> `[M, C]`: the maximum over each output's active inputs. The first one wins a tie."""
    return _MaxPool.apply(features, neighbours)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, neighbours: Neighbours) -> Tensor:
        ctx.neighbours, ctx.backend = neighbours, backend_for(features)
        maxima, winners = ctx.backend.max_pool(features, neighbours.table)
        ctx.save_for_backward(winners)
        return maxima

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.backend.max_pool_gradient(gradient, *ctx.saved_tensors, ctx.neighbours.transposed.table), None
