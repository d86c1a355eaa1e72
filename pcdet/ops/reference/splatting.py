"""Splatting, a few depths at a time. `pcdet.ops.splatting` describes the arguments."""

import torch
from torch import Tensor

from pcdet.ops.reference.neighbours import PAIRS_AT_ONCE, sum_rows


def splat(features: Tensor, weights: Tensor, cells: Tensor, count: int) -> Tensor:
    """`[count, C]`, from `features: [P, C]` and the `[P, D]` weights and cells along each pixel's ray."""
    sums = features.new_zeros(count, features.shape[1])
    for some_weights, some_cells in _by_depths(features, weights, cells):
        products = some_weights[..., None] * features[:, None]
        sums += sum_rows(products.flatten(0, 1), some_cells.flatten(), count)
    return sums


def splat_gradient(gradient: Tensor, features: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the features `[P, C]` and of the weights `[P, D]`, from that of the sums `[count, C]`."""
    feature_gradient = torch.zeros_like(features)
    weight_gradients = []
    if len(gradient) == 0:
        return feature_gradient, torch.zeros_like(weights)
    for some_weights, some_cells in _by_depths(features, weights, cells):
        at_cells = gradient[some_cells.long()].where(some_cells[..., None] >= 0, 0)  # [P, some depths, C]
        feature_gradient += (at_cells * some_weights[..., None]).sum(1)
        weight_gradients.append((at_cells * features[:, None]).sum(2))
    return feature_gradient, torch.cat(weight_gradients, dim=1)


def _by_depths(features: Tensor, weights: Tensor, cells: Tensor) -> list[tuple[Tensor, Tensor]]:
    at_once = 1 + PAIRS_AT_ONCE // max(1, features.numel())
    return list(zip(weights.split(at_once, dim=1), cells.split(at_once, dim=1), strict=True))
