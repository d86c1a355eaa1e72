"""Splatting: the bird's-eye pooling of Lift-Splat-Shoot (Philion and Fidler, 2020) and of BEVFusion.

Each pixel spreads its feature over the cells along its ray, with a weight for each depth. The product of features and
weights would have a row for every depth of every pixel. It is never formed: the result is a sparse matrix of the
weights, times the features.
"""

from typing import Any

import torch
from torch import Tensor

from pcdet.ops.backend import requested_backend, use_backend
from pcdet.ops.declaration import Implementation, Operator
from pcdet.ops.derivatives import first_derivative_only
from pcdet.ops.probe import Arguments, Probe, ProbeInputs
from pcdet.ops.reference import splatting as reference

_PROBE_CELLS = 9


def splat(features: Tensor, weights: Tensor, cells: Tensor, count: int) -> Tensor:
    """Sum the pixels' weighted features in cells. The result and both gradients are deterministic.

    Args:
        features: `[P, C]`.
        weights: `[P, D]`: each pixel's weight at each depth.
        cells: `[P, D]` int32: the cell that lies there, from 0 to `count` - 1, or -1 for none.
        count: The number of cells.

    Returns:
        `[count, C]`, in float32 at least: a cell beside a camera sums thousands of pixels.
    """
    dtype = torch.promote_types(features.dtype, torch.float32)
    return _Splat.apply(features.to(dtype).contiguous(), weights.to(dtype).contiguous(), cells.contiguous(), count)


class _Splat(torch.autograd.Function):
    """Keeps only its inputs for backward."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weights: Tensor, cells: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(features, weights, cells)
        ctx.backend = requested_backend()
        return SPLAT(features, weights, cells, count)

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        with use_backend(ctx.backend):
            feature_gradient, weight_gradient = SPLAT_GRADIENT(gradient, *ctx.saved_tensors)
        return feature_gradient, weight_gradient, None, None


def _probe_rays(inputs: ProbeInputs, channels: int, depths: int) -> Arguments:
    """Some entries have no cell, and the last cell has no entry."""
    features = inputs.normal(torch.float32, inputs.rows, channels)
    weights = inputs.normal(torch.float32, inputs.rows, depths)
    return features, weights, inputs.integers(-1, _PROBE_CELLS - 1, inputs.rows, depths).int()


def _probe_splat(inputs: ProbeInputs, channels: int, depths: int) -> Arguments:
    return *_probe_rays(inputs, channels, depths), _PROBE_CELLS


def _probe_splat_gradient(inputs: ProbeInputs, channels: int, depths: int) -> Arguments:
    return inputs.normal(torch.float32, _PROBE_CELLS, channels), *_probe_rays(inputs, channels, depths)


def _fake_splat(features: Tensor, weights: Tensor, cells: Tensor, count: int) -> Tensor:
    return features.new_empty(count, features.shape[1])


def _fake_splat_gradient(gradient: Tensor, features: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    return features.new_empty(features.shape), weights.new_empty(weights.shape)


_USUAL_RAYS = [(80, 5)]  # channels, depths
_KERNELS = {
    "cpu": Implementation("pcdet.ops.cpu.splatting", self_check=False),
    "cuda": Implementation("ops_cuda.splatting"),
}

SPLAT = Operator(
    reference.splat,
    _KERNELS,
    Probe(
        _probe_splat,
        variant=lambda features, weights, cells, count: (features.shape[1], cells.shape[1]),
        usual_variants=_USUAL_RAYS,
    ),
    fake=_fake_splat,
)
SPLAT_GRADIENT = Operator(
    reference.splat_gradient,
    _KERNELS,
    Probe(
        _probe_splat_gradient,
        variant=lambda gradient, features, weights, cells: (features.shape[1], cells.shape[1]),
        usual_variants=_USUAL_RAYS,
    ),
    fake=_fake_splat_gradient,
)
