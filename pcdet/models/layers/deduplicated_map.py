"""A dense map that stores each distinct cell once.

Most of a bird's-eye map is empty. A convolution gives the same answer wherever its window sees the same cells, so
beyond the reach of any occupied cell it has only a few answers: one inside, and some along the edges. Each is worked
out once. Values, statistics and gradients are the dense layers', up to rounding.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcdet.ops import group_rows
from pcdet.ops.convolution import sparse_convolution
from pcdet.ops.distinct import distinct_rows
from pcdet.ops.tables import Neighbours
from pcdet.sparse.fused_norm import can_fuse, is_hooked, norm_relu, suits_cpu_kernels

_CROWDED = 0.7  # the share of distinct cells from which torch's dense layers are as fast


class DeduplicatedMap(NamedTuple):
    rows: Tensor  # [R, C]
    cells: Tensor  # [B, y, x] int32: each cell's row

    @classmethod
    def of(cls, x: Tensor) -> "DeduplicatedMap | Tensor":
        """`x: [B, C, y, x]` itself if that is no slower. Cells of zeros are taken for constants, with no gradient."""
        if not suits_cpu_kernels(x):
            return x
        occupied = (x.detach().amax(1) != 0) | (x.detach().amin(1) != 0)
        if not 0 < occupied.sum() < _CROWDED / 2 * occupied.numel():
            return x
        rows = functional.pad(x.movedim(1, -1)[occupied], (0, 0, 1, 0))
        return cls(rows, occupied.flatten().cumsum(0, dtype=torch.int32).view_as(occupied) * occupied)

    @property
    def counts(self) -> Tensor:
        """`[R]`: the cells of each row."""
        return self.cells.flatten().bincount(minlength=len(self.rows)).to(self.rows.dtype)

    def dense(self) -> Tensor:
        """`[B, C, y, x]`, with the channels last in memory."""
        return group_rows(self.rows, self.cells).movedim(-1, 1)


class DeduplicatedSequential(nn.Sequential):
    """Blocks of convolution, BatchNorm and ReLU. Any other layer, or a hook, makes it a plain sequence."""

    @property
    def takes_mosaics(self) -> bool:
        ordinary = all(_is_ordinary(conv) and can_fuse(norm, relu) for conv, norm, relu in self._blocks())
        return ordinary and not any(map(is_hooked, self.modules()))

    def forward(self, input: Any) -> Any:
        if not (isinstance(input, DeduplicatedMap) or (suits_cpu_kernels(input) and self.takes_mosaics)):
            return super().forward(input)
        for conv, norm, _ in self._blocks():
            if isinstance(input, DeduplicatedMap) and len(input.rows) < _CROWDED * input.cells.numel():
                x = _enlarge(input, conv) if conv.transposed else _convolve(input, conv)
                input = x._replace(rows=norm_relu(norm, x.rows, x.counts))
            else:  # with the channels last, the CPU's convolutions reorder nothing, and each cell is a row
                y = conv(as_tensor(input).contiguous(memory_format=torch.channels_last)).movedim(1, -1)
                input = norm_relu(norm, y.flatten(0, 2)).view(y.shape).movedim(-1, 1)
        return input

    def _blocks(self) -> list[tuple[Any, ...]]:
        layers = [layer for layer in self if type(layer) is not nn.Identity]
        return list(itertools.zip_longest(layers[::3], layers[1::3], layers[2::3]))


def as_tensor(x: DeduplicatedMap | Tensor) -> Tensor:
    return x.dense() if isinstance(x, DeduplicatedMap) else x


def concatenate(maps: Sequence[DeduplicatedMap | Tensor]) -> Tensor:
    """Along the channels."""
    mosaics = [own for own in maps if isinstance(own, DeduplicatedMap)]
    if len(mosaics) < len(maps) or len({own.rows.shape[1] for own in mosaics}) > 1:
        return torch.cat(list(map(as_tensor, maps)), dim=1)
    # Each cell of the result is written once.
    firsts = itertools.accumulate((len(own.rows) for own in mosaics), initial=0)
    cells = torch.stack([own.cells + first for own, first in zip(mosaics, firsts, strict=False)], dim=-1)
    return group_rows(torch.cat([own.rows for own in mosaics]), cells).flatten(-2).movedim(-1, 1)


def _is_ordinary(conv: Any) -> bool:
    if type(conv) not in (nn.Conv2d, nn.ConvTranspose2d) or conv.bias is not None or isinstance(conv.padding, str):
        return False
    tiles = conv.kernel_size == conv.stride and not any(conv.padding + conv.output_padding)
    return (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros") and (tiles or not conv.transposed)


def _convolve(x: DeduplicatedMap, conv: Any) -> DeduplicatedMap:
    windows = functional.pad(x.cells, [conv.padding[1]] * 2 + [conv.padding[0]] * 2, value=-1)
    for axis, (size, stride) in enumerate(zip(conv.kernel_size, conv.stride, strict=True), start=1):
        windows = windows.unfold(axis, size, stride)
    table, cells = distinct_rows(windows.flatten(3).flatten(0, 2))
    weight = conv.weight.flatten(2).permute(2, 1, 0)  # [taps, in, out]

    # A row that several cells share is multiplied once for each tap, and added wherever that tap reads it.
    is_shared = x.counts > 1
    products = x.rows[is_shared] @ weight
    reads_shared = functional.pad(is_shared, (0, 1))[table]
    outputs, taps = reads_shared.nonzero(as_tuple=True)
    chosen = taps * products.shape[1] + (is_shared.cumsum(0) - 1)[table[outputs, taps]]
    starts = torch.searchsorted(outputs.contiguous(), torch.arange(len(table), device=outputs.device))
    rows = sparse_convolution(x.rows, weight, Neighbours(table.masked_fill(reads_shared, -1), len(x.rows)))
    rows += functional.embedding_bag(chosen, products.flatten(0, 1), starts, mode="sum")
    return DeduplicatedMap(rows, cells.view(windows.shape[:3]))


def _enlarge(x: DeduplicatedMap, conv: Any) -> DeduplicatedMap:
    """Each cell becomes a tile of its own."""
    (height, width), (batch, ny, nx) = conv.stride, x.cells.shape
    rows = x.rows @ conv.weight.movedim(1, -1).flatten(1)
    places = torch.arange(height * width, dtype=torch.int32, device=rows.device).view(height, 1, width)
    cells = x.cells[:, :, None, :, None] * (height * width) + places
    return DeduplicatedMap(rows.view(-1, conv.out_channels), cells.reshape(batch, ny * height, nx * width))
