"""Splatting. `pcdet.ops.splatting` describes the arguments."""

import torch
from torch import Tensor

from pcdet.jit import kernel
from pcdet.ops.cpu.threads import in_pieces
from pcdet.structures.geometry import Array

_PIXELS = 256  # the fewest that are worth a thread


def splat(features: Tensor, weights: Tensor, cells: Tensor, count: int) -> Tensor:
    """`[count, C]`. One thread adds, so the order is fixed."""
    sums = features.new_zeros(count, features.shape[1])
    _splat(*_arrays(features, weights, cells), sums.numpy())
    return sums


def splat_gradient(gradient: Tensor, features: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the features `[P, C]` and of the weights `[P, D]`."""
    feature_gradient = features.new_zeros(features.shape)
    weight_gradient = torch.zeros(weights.shape, dtype=weights.dtype)
    arrays = _arrays(gradient, features, weights, cells, feature_gradient, weight_gradient)
    in_pieces(_splat_gradient, len(features), _PIXELS, *arrays)
    return feature_gradient, weight_gradient


def _arrays(*tensors: Tensor) -> list[Array]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


@kernel
def _splat(features: Array, weights: Array, cells: Array, sums: Array) -> None:
    for pixel in range(len(features)):
        feature = features[pixel]
        for depth in range(cells.shape[1]):
            if cells[pixel, depth] < 0:
                continue
            weight = weights[pixel, depth]
            total = sums[cells[pixel, depth]]
            for channel in range(len(feature)):
                total[channel] += weight * feature[channel]


@kernel
def _splat_gradient(
    start: int,
    stop: int,
    gradient: Array,
    features: Array,
    weights: Array,
    cells: Array,
    feature_gradient: Array,
    weight_gradient: Array,
) -> None:
    for pixel in range(start, stop):
        feature = features[pixel]
        total = feature_gradient[pixel]
        for depth in range(cells.shape[1]):
            if cells[pixel, depth] < 0:
                continue
            at_cell = gradient[cells[pixel, depth]]
            weight = weights[pixel, depth]
            for channel in range(len(feature)):
                total[channel] += weight * at_cell[channel]
            product = weight_gradient[pixel, depth]  # a zero of the right type
            for channel in range(len(feature)):
                product += at_cell[channel] * feature[channel]
            weight_gradient[pixel, depth] = product
