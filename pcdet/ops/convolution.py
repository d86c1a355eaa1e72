"""The products of a sparse convolution, over a neighbour table (see `tables`).

Forward, each output row is the sum over its taps of an input row times that tap's matrix. The gradient for the input
is the same product over the transposed table, with transposed matrices. So two operators do all the work: `convolve`
and `weight_gradient`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pcdet.ops.backend import requested_backend, use_backend
from pcdet.ops.declaration import Implementation, Operator
from pcdet.ops.probe import FLOAT_TYPES, Arguments, Probe, ProbeInputs
from pcdet.ops.reference import convolution as reference
from pcdet.ops.tables import Neighbours

SPCONV_MAX_BYTES = 2**31 - 1  # of one matrix


def sparse_convolution(features: Tensor, weight: Tensor, neighbours: Neighbours) -> Tensor:
    """Convolves the rows of a sparse tensor. Sums are kept in float32 or better, under autocast too.

    Args:
        features: `[N, in]`.
        weight: `[taps, in, out]`.
        neighbours: With a table `[M, taps]`.

    Returns:
        `[M, out]`, with gradients for the features and the weights.
    """
    device_type = features.device.type
    if torch.is_autocast_enabled(device_type) and features.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device_type)
        features = features.to(dtype)
        weight = weight.to(dtype)
    if features.dtype != weight.dtype or features.device != weight.device:
        raise TypeError(
            f"the features are {features.dtype} on {features.device}, "
            f"but the weights are {weight.dtype} on {weight.device}"
        )
    return _Convolution.apply(features, weight, neighbours)


class _Convolution(torch.autograd.Function):
    """Saves only the features and the weights: gathered rows are never kept."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, neighbours: Neighbours) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.neighbours = neighbours
        ctx.backend = requested_backend()
        return CONVOLVE(features, weight, neighbours.table)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        features, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        features_gradient = None
        weight_gradient = None
        with use_backend(ctx.backend):
            if ctx.needs_input_grad[0]:
                features_gradient = _input_gradient(gradient, weight, ctx.neighbours)
            if ctx.needs_input_grad[1]:
                weight_gradient = WEIGHT_GRADIENT(features, gradient, ctx.neighbours.table)
        return features_gradient, weight_gradient, None


def _input_gradient(gradient: Tensor, weight: Tensor, neighbours: Neighbours) -> Tensor:
    """A symmetric table needs no transposed one: reversing the taps of the small weight does as well."""
    if neighbours.symmetric:
        return CONVOLVE(gradient, weight.flip(0).mT, neighbours.table)
    return CONVOLVE(gradient, weight.mT, neighbours.transposed.table)


def _suits_spconv(features: Tensor, weight_or_gradient: Tensor, table: Tensor) -> bool:
    """False for what spconv would fail on: no rows, a matrix past its limit, or a type that it lacks."""
    if len(features) == 0 or len(table) == 0:
        return False
    rows = max(len(features), len(table))
    channels = max(features.shape[1], weight_or_gradient.shape[-1])
    if rows * channels * features.element_size() > SPCONV_MAX_BYTES:
        return False
    return features.dtype == torch.float32 or (features.dtype == torch.float16 and features.is_cuda)


def _probe_convolve(inputs: ProbeInputs, dtype: torch.dtype, taps: int, c_in: int, c_out: int) -> Arguments:
    features = inputs.normal(dtype, inputs.rows, c_in)
    weight = inputs.normal(dtype, taps, c_in, c_out)
    return features, weight, inputs.table(taps)


def _probe_weight_gradient(inputs: ProbeInputs, dtype: torch.dtype, taps: int, c_in: int, c_out: int) -> Arguments:
    features = inputs.normal(dtype, inputs.rows, c_in)
    gradient = inputs.normal(dtype, inputs.rows, c_out)
    return features, gradient, inputs.table(taps)


def _fake_convolve(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    return features.new_empty(table.shape[0], weight.shape[2])


def _fake_weight_gradient(features: Tensor, gradient: Tensor, table: Tensor) -> Tensor:
    return features.new_empty(table.shape[1], features.shape[1], gradient.shape[1])


_USUAL_LAYERS = [(dtype, 27, 32, 64) for dtype in FLOAT_TYPES]  # type, taps, input and output channels
_KERNELS = {
    "cpu": Implementation("pcdet.ops.cpu.convolution", self_check=False),
    "cuda": Implementation("ops_cuda.convolution"),
    "spconv": Implementation("pcdet.ops.spconv_products", accepts=_suits_spconv),
}

CONVOLVE = Operator(
    reference.convolve,
    _KERNELS,
    Probe(
        _probe_convolve,
        variant=lambda features, weight, table: (features.dtype, *weight.shape),
        usual_variants=_USUAL_LAYERS,
        is_matrix_product=True,
    ),
    fake=_fake_convolve,
)
WEIGHT_GRADIENT = Operator(
    reference.weight_gradient,
    _KERNELS,
    Probe(
        _probe_weight_gradient,
        variant=lambda features, gradient, table: (
            features.dtype,
            table.shape[1],
            features.shape[1],
            gradient.shape[1],
        ),
        usual_variants=_USUAL_LAYERS,
        is_matrix_product=True,
    ),
    fake=_fake_weight_gradient,
)
