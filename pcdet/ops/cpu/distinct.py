"""Equal rows, found with a hash table."""

import numpy as np
import torch
from torch import Tensor

from pcdet.jit import kernel
from pcdet.structures.geometry import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio spreads neighbouring values


def distinct_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of int32 `[N, K]`: the distinct rows in the order of their first appearance, and each row's number among them."""
    bits = max(1, 2 * len(rows)).bit_length()
    first_rows, numbers = _distinct(rows.contiguous().numpy(), bits)
    return rows.index_select(0, torch.from_numpy(first_rows)), torch.from_numpy(numbers)


@kernel
def _distinct(rows: Array, bits: int) -> tuple[Array, Array]:
    """The table has 2^bits slots and is at most half full. On a collision, the next slot is tried."""
    slots = np.full(1 << bits, -1, np.int32)  # the number of a distinct row, or -1
    first_rows = np.empty(len(rows), np.int64)
    numbers = np.empty(len(rows), np.int32)
    count = 0
    for row in range(len(rows)):
        code = np.uint64(0)
        for value in rows[row]:
            code = (code + np.uint64(value)) * _GOLDEN
        slot = np.int64(code >> np.uint64(64 - bits))
        while slots[slot] >= 0 and _differ(rows, row, first_rows[slots[slot]]):
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            slots[slot] = count
            first_rows[count] = row
            count += 1
        numbers[row] = slots[slot]
    return first_rows[:count], numbers


@kernel
def _differ(rows: Array, first: int, second: int) -> bool:
    different = False
    for column in range(rows.shape[1]):
        different |= rows[first, column] != rows[second, column]
    return different
