"""Sparse max pooling over a neighbour table (see `tables`)."""

from typing import Any

import torch
from torch import Tensor

from pcdet.ops.backend import requested_backend, use_backend
from pcdet.ops.declaration import Implementation, Operator
from pcdet.ops.derivatives import first_derivative_only
from pcdet.ops.probe import FLOAT_TYPES, Arguments, Probe, ProbeInputs
from pcdet.ops.reference import pooling as reference
from pcdet.ops.tables import Neighbours


def sparse_max_pool(features: Tensor, neighbours: Neighbours) -> Tensor:
    """`[N, C]` -> `[M, C]`: the maximum over each output's active inputs. The first one wins a tie."""
    return _MaxPool.apply(features, neighbours)


class _MaxPool(torch.autograd.Function):
    """Remembers which tap gave each maximum, and passes the gradient back along that tap alone."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, neighbours: Neighbours) -> Tensor:
        maxima, winners = MAX_POOL(features, neighbours.table)
        ctx.save_for_backward(winners)
        ctx.neighbours = neighbours
        ctx.backend = requested_backend()
        return maxima

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        [winners] = ctx.saved_tensors
        with use_backend(ctx.backend):
            return MAX_POOL_GRADIENT(gradient, winners, ctx.neighbours.transposed.table), None


def _probe_max_pool(inputs: ProbeInputs, dtype: torch.dtype, taps: int, channels: int) -> Arguments:
    return inputs.normal(dtype, inputs.rows, channels), inputs.table(taps)


def _probe_max_pool_gradient(inputs: ProbeInputs, dtype: torch.dtype, taps: int, channels: int) -> Arguments:
    winners = inputs.integers(0, taps, inputs.rows, channels).int()
    return inputs.normal(dtype, inputs.rows, channels), winners, inputs.table(taps)


def _fake_max_pool(features: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    maxima = features.new_empty(table.shape[0], features.shape[1])
    return maxima, torch.empty_like(maxima, dtype=torch.int32)


def _fake_max_pool_gradient(gradient: Tensor, winners: Tensor, transposed: Tensor) -> Tensor:
    return gradient.new_empty(transposed.shape[0], gradient.shape[1])


_USUAL_LAYERS = [(dtype, 8, 32) for dtype in FLOAT_TYPES]  # type, taps, channels
_KERNELS = {"cuda": Implementation("ops_cuda.pooling")}  # the layer is too rare to be worth a kernel on the CPU

MAX_POOL = Operator(
    reference.max_pool,
    _KERNELS,
    Probe(
        _probe_max_pool,
        variant=lambda features, table: (features.dtype, table.shape[1], features.shape[1]),
        usual_variants=_USUAL_LAYERS,
    ),
    fake=_fake_max_pool,
)
MAX_POOL_GRADIENT = Operator(
    reference.max_pool_gradient,
    _KERNELS,
    Probe(
        _probe_max_pool_gradient,
        variant=lambda gradient, winners, transposed: (gradient.dtype, transposed.shape[1], gradient.shape[1]),
        usual_variants=_USUAL_LAYERS,
    ),
    fake=_fake_max_pool_gradient,
)
