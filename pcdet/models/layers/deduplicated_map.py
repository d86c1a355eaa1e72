"""A dense map that stores each distinct cell once, and the 2D backbone's layers on it. It is a shortcut for the CPU.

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

from pcdet.ops.convolution import sparse_convolution
from pcdet.ops.distinct import distinct_rows
from pcdet.ops.neighbours import group_valid_rows
from pcdet.ops.tables import Neighbours
from pcdet.sparse.fused_norm import can_fuse, is_hooked, norm_relu, suits_cpu_kernels

_CROWDED = 0.7  # the share of distinct cells from which torch's dense layers are as fast
_CROWDED_INPUT = _CROWDED / 2  # lower for a map that enters, because each convolution makes more cells distinct


class DeduplicatedMap(NamedTuple):
    """A map `[B, C, y, x]` as a palette of feature rows, and the row that each cell shows."""

    rows: Tensor
    """`[R, C]`: the distinct features."""
    cells: Tensor
    """int32 `[B, y, x]`: each cell's row."""

    @classmethod
    def of(cls, x: Tensor) -> "DeduplicatedMap | Tensor":
        """Let all empty cells of a map share one row, if that pays.

        Args:
            x: `[B, C, y, x]`. Cells whose channels are all zero are taken for constants, and get no gradient.

        Returns:
            The deduplicated map. It is `x` itself if that is crowded, wholly empty, or not for the CPU's kernels.
        """
        if not suits_cpu_kernels(x):
            return x
        values = x.detach()
        occupied = (values.amax(1) != 0) | (values.amin(1) != 0)
        if not 0 < occupied.sum() < _CROWDED_INPUT * occupied.numel():
            return x
        rows = functional.pad(x.movedim(1, -1)[occupied], (0, 0, 1, 0))  # row 0 is for the empty cells
        row_if_occupied = occupied.flatten().cumsum(0, dtype=torch.int32).view_as(occupied)
        return cls(rows, row_if_occupied * occupied)

    @property
    def counts(self) -> Tensor:
        """`[R]`, in the rows' type: how many cells show each row."""
        return self.cells.flatten().bincount(minlength=len(self.rows)).to(self.rows.dtype)

    @property
    def is_crowded(self) -> bool:
        """Whether so many cells are distinct that the shortcut no longer pays."""
        return len(self.rows) >= _CROWDED * self.cells.numel()

    def dense(self) -> Tensor:
        """The ordinary map, `[B, C, y, x]`, with the channels last in memory."""
        return group_valid_rows(self.rows, self.cells).movedim(-1, 1)


class DeduplicatedSequential(nn.Sequential):
    """Blocks of convolution, BatchNorm and ReLU, which run on a `DeduplicatedMap` too.

    The shortcut does the layers' work without calling them. So any other layer, or a hook, makes this a plain
    sequence, which takes only tensors.
    """

    @property
    def takes_deduplicated_maps(self) -> bool:
        """Whether `forward` may be given a `DeduplicatedMap`: all blocks are ordinary, and nothing has a hook."""
        for conv, norm, activation in self._blocks():
            if not _is_ordinary(conv) or not can_fuse(norm, activation):
                return False
        return not any(is_hooked(module) for module in self.modules())

    def forward(self, input: Any) -> Any:
        """Run the blocks.

        Args:
            input: A tensor `[B, C, y, x]`, or a `DeduplicatedMap` if `takes_deduplicated_maps`.

        Returns:
            A tensor for a tensor. A deduplicated map stays one until it is crowded: see `as_tensor`.
        """
        x = input
        if not isinstance(x, DeduplicatedMap) and not (suits_cpu_kernels(x) and self.takes_deduplicated_maps):
            return super().forward(x)
        for conv, norm, _ in self._blocks():
            if isinstance(x, DeduplicatedMap) and not x.is_crowded:
                x = _deduplicated_block(x, conv, norm)
            else:
                x = _dense_block(x, conv, norm)
        return x

    def _blocks(self) -> list[tuple[Any, ...]]:
        """The layers in threes, without the placeholders that keep checkpoints' numbering. None fills up the last."""
        layers = [layer for layer in self if type(layer) is not nn.Identity]
        return list(itertools.zip_longest(layers[::3], layers[1::3], layers[2::3]))


def as_tensor(x: DeduplicatedMap | Tensor) -> Tensor:
    """Either kind of map as an ordinary one, `[B, C, y, x]`."""
    if isinstance(x, DeduplicatedMap):
        return x.dense()
    return x


def concatenate(maps: Sequence[DeduplicatedMap | Tensor]) -> Tensor:
    """Join maps of one size along their channels: `[B, the sum of all C, y, x]`."""
    deduplicated = [x for x in maps if isinstance(x, DeduplicatedMap)]
    widths = {x.rows.shape[1] for x in deduplicated}
    if len(deduplicated) < len(maps) or len(widths) > 1:
        return torch.cat([as_tensor(x) for x in maps], dim=1)

    # One gather from all maps' rows writes each cell of the result once.
    renumbered = []
    first_row = 0
    for x in deduplicated:
        renumbered.append(x.cells + first_row)
        first_row += len(x.rows)
    cells = torch.stack(renumbered, dim=-1)  # [B, y, x, maps]
    rows = torch.cat([x.rows for x in deduplicated])
    return group_valid_rows(rows, cells).flatten(-2).movedim(-1, 1)


def _is_ordinary(conv: Any) -> bool:
    """Whether `_convolve` or `_enlarge` does exactly what this layer does."""
    if type(conv) not in (nn.Conv2d, nn.ConvTranspose2d) or conv.bias is not None:
        return False
    if isinstance(conv.padding, str) or conv.padding_mode != "zeros":
        return False
    if conv.groups != 1 or conv.dilation != (1, 1):
        return False
    if conv.transposed:  # its windows must tile the output, with no overlap and no gap
        return conv.kernel_size == conv.stride and not any(conv.padding) and not any(conv.output_padding)
    return True


def _deduplicated_block(x: DeduplicatedMap, conv: Any, norm: Any) -> DeduplicatedMap:
    """Convolution, BatchNorm and ReLU. In the statistics, a row counts once for each cell that shows it."""
    if conv.transposed:
        x = _enlarge(x, conv)
    else:
        x = _convolve(x, conv)
    return DeduplicatedMap(norm_relu(norm, x.rows, x.counts), x.cells)


def _dense_block(x: DeduplicatedMap | Tensor, conv: Any, norm: Any) -> Tensor:
    """The same on every cell. With the channels last, the convolution reorders nothing, and each cell is a row."""
    convolved = conv(as_tensor(x).contiguous(memory_format=torch.channels_last))
    by_cell = convolved.movedim(1, -1)  # [B, y, x, C]
    rows = norm_relu(norm, by_cell.flatten(0, 2))
    return rows.view(by_cell.shape).movedim(-1, 1)


def _convolve(x: DeduplicatedMap, conv: Any) -> DeduplicatedMap:
    """A convolution, with one output row for each distinct window.

    The distinct windows are a neighbour table, `[outputs, taps]`, so this is a sparse convolution over the rows.
    """
    windows = _windows(x.cells, conv)
    table, cells = distinct_rows(windows.flatten(0, 2))
    weight = conv.weight.flatten(2).permute(2, 1, 0)  # [taps, in, out]

    # A row that several cells share is multiplied once for each tap, and added wherever that tap reads it.
    is_shared = x.counts > 1
    shared_products = x.rows[is_shared] @ weight  # [taps, shared rows, out]
    reads_shared = functional.pad(is_shared, (0, 1))[table]  # the table's -1 finds the False at the end
    product_numbers, starts = _products_to_add(table, reads_shared, is_shared, shared_products.shape[1])

    unshared = Neighbours(table.masked_fill(reads_shared, -1), len(x.rows))
    rows = sparse_convolution(x.rows, weight, unshared)
    rows += functional.embedding_bag(product_numbers, shared_products.flatten(0, 1), starts, mode="sum")
    return DeduplicatedMap(rows, cells.view(windows.shape[:3]))


def _windows(cells: Tensor, conv: Any) -> Tensor:
    """`[B, y, x]` -> `[B, output y, output x, taps]`: the row that each tap reads, or -1 in the padding."""
    pad_y, pad_x = conv.padding
    padded = functional.pad(cells, [pad_x, pad_x, pad_y, pad_y], value=-1)
    along_y = padded.unfold(1, conv.kernel_size[0], conv.stride[0])
    along_both = along_y.unfold(2, conv.kernel_size[1], conv.stride[1])
    return along_both.flatten(3)


def _products_to_add(
    table: Tensor, reads_shared: Tensor, is_shared: Tensor, shared_count: int
) -> tuple[Tensor, Tensor]:
    """Which products of a tap and a shared row each output sums, in the form that `embedding_bag` takes.

    Args:
        table: `[outputs, taps]`: the row that each tap reads.
        reads_shared: bool `[outputs, taps]`: whether that is a shared row.
        is_shared: bool `[R]`: the rows that several cells show.
        shared_count: How many those are.

    Returns:
        The products' numbers among `taps * shared_count`, output after output, and `[outputs]`: where each starts.
    """
    outputs, taps = reads_shared.nonzero(as_tuple=True)
    number_among_shared = is_shared.cumsum(0) - 1
    product_numbers = taps * shared_count + number_among_shared[table[outputs, taps]]
    starts = torch.searchsorted(outputs.contiguous(), torch.arange(len(table), device=outputs.device))
    return product_numbers, starts


def _enlarge(x: DeduplicatedMap, conv: Any) -> DeduplicatedMap:
    """A transposed convolution whose kernel is its stride: each cell becomes a tile, and each row that tile's rows."""
    tile_height, tile_width = conv.stride
    tile_cells = tile_height * tile_width
    frames, height, width = x.cells.shape

    weight = conv.weight.movedim(1, -1).flatten(1)  # [in, tile cells * out]
    rows = (x.rows @ weight).view(-1, conv.out_channels)

    place_in_tile = torch.arange(tile_cells, dtype=torch.int32, device=rows.device).view(tile_height, 1, tile_width)
    cells = x.cells[:, :, None, :, None] * tile_cells + place_in_tile  # [B, y, tile y, x, tile x]
    return DeduplicatedMap(rows, cells.reshape(frames, height * tile_height, width * tile_width))
