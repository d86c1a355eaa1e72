"""The geometry that the sparse operators share. Every grid has three axes, z, y and x; a 2D one has depth 1.

A site is named by an int64 key, ((batch * depth + z) * height + y) * width + x, so sorted keys are sites in
lexicographic order. A neighbour table is int32 `[output row, tap] -> input row or -1`, taps in z, y, x order.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]


class Window(NamedTuple):
    """Along each axis, tap k of output o reads the input at o * stride - padding + k * dilation."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def output_shape(self, shape: Shape) -> Shape:
        return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(shape, *self, strict=True))


def encode_keys(batch: Tensor, z: Tensor, y: Tensor, x: Tensor, shape: Shape) -> Tensor:
    return ((batch.long() * shape[0] + z) * shape[1] + y) * shape[2] + x


def decode_keys(keys: Tensor, shape: Shape) -> Tensor:
    """`[N]` -> int64 `[N, 4]`: batch, z, y, x."""
    columns = []
    for size in reversed(shape):
        rest = keys // size
        columns.append(keys - rest * size)
        keys = rest
    return torch.stack([keys, *reversed(columns)], dim=1)
