"""Sparse max pooling, one tap at a time."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def max_pool(features: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The maxima `[M, C]`, and the int32 tap that gave each. The first wins a tie, and a NaN beats any number."""
    padded = pad(features, (0, 0, 0, 1))  # row -1
    maxima = features.new_zeros(table.shape[0], features.shape[1])
    winners = torch.full_like(maxima, -1, dtype=torch.int32)
    for tap, rows in enumerate(table.unbind(1)):
        values = padded[rows]
        is_present = (rows >= 0)[:, None]
        is_better = is_present & ((winners < 0) | (values > maxima) | values.isnan())
        maxima = values.where(is_better, maxima)
        winners = winners.masked_fill(is_better, tap)
    return maxima, winners


def max_pool_gradient(gradient: Tensor, winners: Tensor, transposed: Tensor) -> Tensor:
    """`[M, C]` -> `[N, C]`: each input row collects the gradients of the outputs that it won."""
    padded_gradient = pad(gradient, (0, 0, 0, 1))  # row -1
    padded_winners = pad(winners, (0, 0, 0, 1), value=-1)
    sum_type = torch.promote_types(gradient.dtype, torch.float32)
    total = gradient.new_zeros(transposed.shape[0], gradient.shape[1], dtype=sum_type)
    for tap, rows in enumerate(transposed.unbind(1)):
        total += padded_gradient[rows].where(padded_winners[rows] == tap, 0)
    return total.to(gradient.dtype)
