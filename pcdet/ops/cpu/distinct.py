import numpy as np
import torch
from torch import Tensor

from pcdet.ops.cpu.jit import kernel
from pcdet.structures.geometry import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def distinct_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of int32 `[N, K]`: the distinct rows in the order of their first appearance, and each row's number among them."""
    firsts, numbers = _distinct(rows.contiguous().numpy(), max(1, 2 * len(rows)).bit_length())
    return rows.index_select(0, torch.from_numpy(firsts)), torch.from_numpy(numbers)


@kernel
def _distinct(rows: Array, bits: int) -> tuple[Array, Array]:
    slots = np.full(1 << bits, -1, np.int32)
    firsts, numbers, count = np.empty(len(rows), np.int64), np.empty(len(rows), np.int32), 0
    for i in range(len(rows)):
        code = np.uint64(0)
        for value in rows[i]:
            code = (code + np.uint64(value)) * _GOLDEN
        slot = np.int64(code >> np.uint64(64 - bits))
        while slots[slot] >= 0 and _differ(rows, i, firsts[slots[slot]]):
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            slots[slot], firsts[count] = count, i
            count += 1
        numbers[i] = slots[slot]
    return firsts[:count], numbers


@kernel
def _differ(rows: Array, i: int, j: int) -> bool:
    different = False
    for column in range(rows.shape[1]):
        different |= rows[i, column] != rows[j, column]
    return different
