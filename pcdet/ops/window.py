"""The geometry that the sparse operators share. Every grid has three axes, z, y and x; a 2D one has depth 1.

A *site* is an active cell of the grid. It is named by an int64 *key*, ((batch * depth + z) * height + y) * width + x,
so sorted keys are sites in lexicographic order. A *tap* is one cell of a kernel's window, such as one of the 27 of a
3 x 3 x 3 kernel. A *neighbour table* is int32 `[output row, tap] -> input row or -1`, with the taps in z, y, x order.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]


class Window(NamedTuple):
    """The geometry of a convolution or a pooling. Each field has three values, for z, y and x.

    Along each axis, tap k of output o reads the input at o * stride - padding + k * dilation.
    """

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @property
    def taps(self) -> int:
        """The number of cells in the window."""
        return math.prod(self.kernel)

    def output_shape(self, shape: Shape) -> Shape:
        """The output grid for an input grid, as for a dense convolution."""
        sizes = []
        for size, kernel, stride, padding, dilation in zip(shape, *self, strict=True):
            span = dilation * (kernel - 1) + 1
            sizes.append((size + 2 * padding - span) // stride + 1)
        return tuple(sizes)

    def input_shape(self, shape: Shape) -> Shape:
        """The smallest input grid that has this output grid. It is the output grid of a transposed convolution."""
        sizes = []
        for size, kernel, stride, padding, dilation in zip(shape, *self, strict=True):
            span = dilation * (kernel - 1) + 1
            sizes.append((size - 1) * stride + span - 2 * padding)
        return tuple(sizes)


def encode_keys(batch: Tensor, z: Tensor, y: Tensor, x: Tensor, shape: Shape) -> Tensor:
    """The int64 keys of positions in a grid. The four tensors broadcast against each other."""
    return ((batch.long() * shape[0] + z) * shape[1] + y) * shape[2] + x


def opens_run(keys: Tensor) -> Tensor:
    """bool `[N]`: which of the sorted `keys: [N]` is the first with its value."""
    if torch.compiler.is_exporting():  # a tracer cannot tell whether there is a first key
        return keys != torch.cat([keys.new_full((1,), -2), keys])[:-1]
    return keys.diff(prepend=keys[:1] - 1) != 0


def decode_keys(keys: Tensor, shape: Shape) -> Tensor:
    """`[N]` -> int64 `[N, 4]`: batch, z, y, x."""
    columns = []
    for size in reversed(shape):
        quotient = keys // size
        columns.append(keys - quotient * size)
        keys = quotient
    return torch.stack([keys, *reversed(columns)], dim=1)
