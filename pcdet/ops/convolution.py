"""The products of a sparse convolution, over a neighbour table (see `tables`).

Forward, each output row is the sum over its taps of an input row times that tap's matrix. The gradient for the input
is the same product over the transposed table, with transposed matrices. So two operators do all the work: `convolve`
and `weight_gradient`. A third folds a BatchNorm into the first, for inference on a GPU.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pcdet.ops.backend import requested_backend, use_backend
from pcdet.ops.declaration import Implementation, Operator
from pcdet.ops.derivatives import first_derivative_only
from pcdet.ops.probe import FLOAT_TYPES, Arguments, Probe, ProbeInputs, Variant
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
    features, weight = _operands(features, weight)
    return _Convolution.apply(features, weight, neighbours)


class FixedNorm(NamedTuple):
    """A BatchNorm in evaluation mode, and what follows it.

    Attributes:
        mean: `[C]` float32, the running mean.
        variance: `[C]`, the running variance.
        scale: `[C]`, the layer's weight.
        shift: `[C]`, the layer's bias.
        epsilon: What is added to the variance.
        relu: Whether a ReLU follows.
    """

    mean: Tensor
    variance: Tensor
    scale: Tensor
    shift: Tensor
    epsilon: float
    relu: bool


def normalised_convolution(
    features: Tensor, weight: Tensor, bias: Tensor | None, norm: FixedNorm, neighbours: Neighbours
) -> Tensor:
    """`sparse_convolution`, a `bias: [out]` if there is one, and `norm`, in one kernel. It has no gradient."""
    features, weight = _operands(features, weight)
    if bias is not None:
        bias = bias.float()
    return CONVOLVE_AND_NORMALISE(features, weight, neighbours.table, bias, *norm)


def _operands(features: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The two factors in the type that autocast asks for, checked to be alike."""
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
    return features, weight


class _Convolution(torch.autograd.Function):
    """Saves only the features and the weights: gathered rows are never kept."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, neighbours: Neighbours) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.neighbours = neighbours
        ctx.backend = requested_backend()
        return CONVOLVE(features, weight, neighbours.table)

    @staticmethod
    @first_derivative_only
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


def _probe_convolve_and_normalise(
    inputs: ProbeInputs, dtype: torch.dtype, taps: int, c_in: int, c_out: int, has_bias: bool, relu: bool
) -> Arguments:
    bias, mean, deviation, scale, shift = inputs.normal(torch.float32, 5, c_out)
    norm = [values.clone() for values in (mean, deviation.square(), scale, shift)]  # aligned, as a layer's are
    given_bias = None
    if has_bias:
        given_bias = bias
    return *_probe_convolve(inputs, dtype, taps, c_in, c_out), given_bias, *norm, 0.1, relu


def _variant_with_norm(features: Tensor, weight: Tensor, table: Tensor, bias: Tensor | None, *norm: Any) -> Variant:
    return features.dtype, *weight.shape, bias is not None, FixedNorm(*norm).relu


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
CONVOLVE_AND_NORMALISE = Operator(
    reference.convolve_and_normalise,
    {"cuda": _KERNELS["cuda"]},
    Probe(
        _probe_convolve_and_normalise,
        variant=_variant_with_norm,
        usual_variants=[(*layer, True, True) for layer in _USUAL_LAYERS],
        is_matrix_product=True,
    ),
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
