import torch
from torch import Tensor
from torch.nn.functional import pad


def max_pool(features: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The maxima `[M, C]`, and the int32 tap that gave each. The first wins a tie, and a NaN beats any number."""
    padded = pad(features, (0, 0, 0, 1))  # row -1
    best = features.new_zeros(len(table), features.shape[1])
    winners = torch.full_like(best, -1, dtype=torch.int32)
    for tap, rows in enumerate(table.unbind(1)):
        values = padded[rows]
        better = (rows >= 0)[:, None] & ((winners < 0) | (values > best) | values.isnan())
        best, winners = values.where(better, best), winners.masked_fill(better, tap)
    return best, winners


def max_pool_gradient(gradient: Tensor, winners: Tensor, transposed: Tensor) -> Tensor:
    padded, winners = pad(gradient, (0, 0, 0, 1)), pad(winners, (0, 0, 0, 1), value=-1)
    total = gradient.new_zeros(
        len(transposed), gradient.shape[1], dtype=torch.promote_types(gradient.dtype, torch.float32)
    )
    for tap, rows in enumerate(transposed.unbind(1)):
        total += padded[rows].where(winners[rows] == tap, 0)
    return total.to(gradient.dtype)
