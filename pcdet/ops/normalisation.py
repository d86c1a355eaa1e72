"""BatchNorm and ReLU as one step, for float32 rows `[N, C]`. It is a shortcut for the CPU, where memory sets the pace.

Forward and backward, it goes over the features five times, where torch's two layers do so twelve times. A row may
stand for `counts` equal ones, and its gradient then for the sum of theirs.
"""

from typing import Any

import torch
from torch import Tensor

from pcdet.ops.backend import requested_backend, use_backend
from pcdet.ops.declaration import Implementation, Operator
from pcdet.ops.derivatives import first_derivative_only
from pcdet.ops.probe import Arguments, Probe, ProbeInputs
from pcdet.ops.reference import normalisation as reference

_PROBE_CHANNELS = 35


def moments(features: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance `[C]` of rows that each count `counts: [N]` times, without a gradient."""
    sums = POWER_SUMS(features.detach().contiguous(), counts)
    mean, mean_square = sums / counts.sum(dtype=torch.float64)
    variance = (mean_square - mean**2).clamp(min=0)
    return mean.float(), variance.float()


class NormRelu(torch.autograd.Function):
    """relu((features - mean) / deviation * weight + bias), or the same without the `relu`.

    With `counts`, the statistics are those of the features themselves, as in training, and the gradient flows through
    them too. With None they are constants.
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        deviation: Tensor,
        counts: Tensor | None,
        relu: bool,
    ) -> Tensor:
        features = features.contiguous()
        cut_off = torch.full_like(mean, 0 if relu else torch.nan)
        affine = torch.stack([mean, weight / deviation, bias, cut_off])
        ctx.save_for_backward(features, affine, deviation, counts, weight)  # the last only for `first_derivative_only`
        ctx.backend = requested_backend()
        return NORM_RELU(features, affine)

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, affine, deviation, counts, _ = ctx.saved_tensors
        gradient = gradient.contiguous()
        with use_backend(ctx.backend):
            bias_gradient, scale_gradient = NORM_RELU_SUMS(features, affine, gradient)
            if counts is None:
                counts = features.new_zeros(len(features))
                correction = features.new_zeros(2, len(deviation))
            else:
                through_statistics = torch.stack([bias_gradient, scale_gradient / deviation**2])  # mean, variance
                correction = through_statistics * affine[1] / counts.sum()
            features_gradient = NORM_RELU_GRADIENT(features, affine, gradient, counts, correction)
        return features_gradient, scale_gradient / deviation, bias_gradient, None, None, None, None


def _probe_rows(inputs: ProbeInputs, rows: int) -> Tensor:
    return inputs.normal(torch.float32, rows, _PROBE_CHANNELS)


def _probe_counts(inputs: ProbeInputs) -> Tensor:
    return inputs.integers(1, 4, inputs.rows).float()


def _probe_power_sums(inputs: ProbeInputs) -> Arguments:
    return _probe_rows(inputs, inputs.rows), _probe_counts(inputs)


def _probe_norm_relu(inputs: ProbeInputs) -> Arguments:
    affine = _probe_rows(inputs, 4)
    affine[3] = torch.where(affine[3] > 0, 0, torch.nan)  # half of the channels have a ReLU
    return _probe_rows(inputs, inputs.rows), affine


def _probe_norm_relu_sums(inputs: ProbeInputs) -> Arguments:
    return *_probe_norm_relu(inputs), _probe_rows(inputs, inputs.rows)


def _probe_norm_relu_gradient(inputs: ProbeInputs) -> Arguments:
    return *_probe_norm_relu_sums(inputs), _probe_counts(inputs), _probe_rows(inputs, 2)


_KERNELS = {"cpu": Implementation("pcdet.ops.cpu.normalisation", self_check=False)}

POWER_SUMS = Operator(reference.power_sums, _KERNELS, Probe(_probe_power_sums))
NORM_RELU = Operator(reference.norm_relu, _KERNELS, Probe(_probe_norm_relu))
NORM_RELU_SUMS = Operator(reference.norm_relu_sums, _KERNELS, Probe(_probe_norm_relu_sums))
NORM_RELU_GRADIENT = Operator(reference.norm_relu_gradient, _KERNELS, Probe(_probe_norm_relu_gradient))
