"""Equal rows, found by sorting."""

import torch
from torch import Tensor


def distinct_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of int32 `[N, K]`: the distinct rows in the order of their first appearance, and each row's number among them."""
    sorted_rows, sorted_number = rows.unique(dim=0, return_inverse=True)
    positions = torch.arange(len(rows), device=rows.device)
    first_position = positions.new_full((len(sorted_rows),), len(rows))
    first_position.scatter_reduce_(0, sorted_number, positions, "amin")
    by_appearance = first_position.argsort()
    return sorted_rows[by_appearance], by_appearance.argsort()[sorted_number].int()
