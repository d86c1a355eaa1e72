"""A neighbour table, rewritten as lists of work with no gaps, for the convolution's kernels.

Most entries of a table are -1. A kernel that tested for those in its main loop could not load ahead, since it would not
know what it needs next. So the tests are made here, once for each table, and the lists are kept for as long as the
table lives: several layers use it, forward and backward. Every list has room for the worst case, so the host reads no
count.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ops_cuda.launch import Kernel, block, blocks, program

_MASKED_AT_ONCE = 128  # rows
_LISTED_AT_ONCE = 512  # rows


class Visits(NamedTuple):
    """The forward product's work. The rows are cut into tiles, and a tile *visits* each tap that one of its rows has.

    Attributes:
        order: `[rows]` int64: the table's rows, tile after tile. Rows with the same taps are together.
        counts: `[tiles]` int32: how many visits each tile makes. Its later entries below are not set.
        taps: `[tiles, taps]` int32: the tap of each visit, in rising order.
        input_rows: `[tiles, taps, rows of a tile]` int32: what each row reads in each visit, or -1.
    """

    order: Tensor
    counts: Tensor
    taps: Tensor
    input_rows: Tensor


class Pairs(NamedTuple):
    """The weight gradient's work: each tap's entries that are not -1, in the order of their output rows.

    Attributes:
        counts: `[taps]` int64: how many each tap has. Its later entries below are not set.
        input_rows: `[taps, rows]` int32.
        output_rows: `[taps, rows]` int32.
    """

    counts: Tensor
    input_rows: Tensor
    output_rows: Tensor


@dataclass
class _Lists:
    """What has been worked out from one table so far."""

    order: Tensor | None = None
    visits: dict[int, Visits] = field(default_factory=dict)  # by the rows of a tile
    pairs: Pairs | None = None


_lists_by_table = WeakIdKeyDictionary()


def _lists_of(table: Tensor) -> _Lists:
    return _lists_by_table.setdefault(table, _Lists())


def visits_of(table: Tensor, tile_rows: int) -> Visits:
    """The visits of `table: [rows, taps]`, in tiles of so many rows."""
    lists = _lists_of(table)
    if lists.order is None:
        lists.order = _sort_rows(table.contiguous())
    if tile_rows not in lists.visits:
        lists.visits[tile_rows] = _list_visits(table.contiguous(), lists.order, tile_rows)
    return lists.visits[tile_rows]


def pairs_of(table: Tensor) -> Pairs:
    """The pairs of `table: [rows, taps]`."""
    lists = _lists_of(table)
    if lists.pairs is None:
        lists.pairs = _list_pairs(table.contiguous())
    return lists.pairs


def _sort_rows(table: Tensor) -> Tensor:
    """Sorts the rows by which taps they have, so that a tile visits few that some of its rows lack."""
    rows, taps = table.shape
    masks = table.new_empty(rows)
    _mask((blocks(rows, _MASKED_AT_ONCE),), table, masks, rows, taps, _MASKED_AT_ONCE)
    return masks.argsort(stable=True)


def _list_visits(table: Tensor, order: Tensor, tile_rows: int) -> Visits:
    rows, taps = table.shape
    tiles = blocks(rows, tile_rows)
    visits = Visits(
        order,
        counts=table.new_empty(tiles),
        taps=table.new_empty(tiles, taps),
        input_rows=table.new_empty(tiles, taps, tile_rows),
    )
    _write_visits((tiles,), table, *visits, rows, taps, tile_rows)
    return visits


def _list_pairs(table: Tensor) -> Pairs:
    """Counts the pairs in each block of rows first. A prefix sum then tells each block where its pairs go."""
    rows, taps = table.shape
    row_blocks = max(1, blocks(rows, _LISTED_AT_ONCE))  # an empty table gets its counts of 0 too
    grid = (row_blocks, taps)
    block_counts = table.new_empty(row_blocks, taps, dtype=torch.int64)
    _count_pairs(grid, table, block_counts, rows, taps, _LISTED_AT_ONCE)
    block_ends = block_counts.cumsum(0)

    pairs = Pairs(
        counts=block_ends.new_empty(taps),
        input_rows=table.new_empty(taps, rows),
        output_rows=table.new_empty(taps, rows),
    )
    _write_pairs(grid, table, block_ends, *pairs, rows, taps, _LISTED_AT_ONCE)
    return pairs


@Kernel
def _mask(
    table: tl.tensor,  # [rows, TAPS]
    masks: tl.tensor,  # out: [rows]
    rows: tl.int64,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program gives each of `BLOCK` rows an int32, with a bit for each tap that the row has.

    It reads `[BLOCK, 32]` entries at a time. Taps that are 32 apart share a bit, which only makes the sort less useful.
    """
    row = block(0, BLOCK)
    bit = tl.arange(0, 32)[None, :]
    bits = tl.zeros((BLOCK,), tl.int32)
    for first_tap in range(0, TAPS, 32):
        in_table = (row < rows)[:, None] & (first_tap + bit < TAPS)
        input_row = tl.load(table + row[:, None] * TAPS + (first_tap + bit), mask=in_table, other=-1)
        is_present = (input_row >= 0).to(tl.int32)
        bits |= tl.sum(is_present << bit, axis=1)  # the bits differ, so their sum is their OR
    tl.store(masks + row, bits, mask=row < rows)


@Kernel
def _write_visits(
    table: tl.tensor,  # [rows, TAPS]
    order: tl.tensor,  # [rows]
    counts: tl.tensor,  # out: [tiles]
    taps: tl.tensor,  # out: [tiles, TAPS]
    input_rows: tl.tensor,  # out: [tiles, TAPS, M]
    rows: tl.int64,
    TAPS: tl.constexpr,
    M: tl.constexpr,
) -> None:
    """One program lists one tile's visits, from `[M, 32]` entries at a time. A prefix sum gives each its slot."""
    tile = program(0)
    place = block(0, M)
    is_row = place < rows
    row = tl.load(order + place, mask=is_row, other=0)

    count = tl.zeros((), tl.int64)
    for first_tap in range(0, TAPS, 32):
        tap = first_tap + tl.arange(0, 32)
        in_table = is_row[:, None] & (tap < TAPS)[None, :]
        input_row = tl.load(table + row[:, None] * TAPS + tap[None, :], mask=in_table, other=-1)
        is_visited = tl.max(input_row, axis=0) >= 0
        visit = tile * TAPS + count + tl.cumsum(is_visited.to(tl.int32), axis=0) - 1
        tl.store(taps + visit, tap, mask=is_visited)
        tl.store(input_rows + visit[None, :] * M + tl.arange(0, M)[:, None], input_row, mask=is_visited[None, :])
        count += tl.sum(is_visited.to(tl.int32))
    tl.store(counts + tile, count.to(tl.int32))


@Kernel
def _count_pairs(
    table: tl.tensor,  # [rows, TAPS]
    block_counts: tl.tensor,  # out: [blocks, TAPS]
    rows: tl.int64,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program counts one tap's pairs in `BLOCK` rows."""
    row = block(0, BLOCK)
    tap = program(1)
    input_row = tl.load(table + row * TAPS + tap, mask=row < rows, other=-1)
    tl.store(block_counts + program(0) * TAPS + tap, tl.sum((input_row >= 0).to(tl.int64)))


@Kernel
def _write_pairs(
    table: tl.tensor,  # [rows, TAPS]
    block_ends: tl.tensor,  # [blocks, TAPS]: the tap's pairs up to the end of the block
    counts: tl.tensor,  # out: [TAPS]
    input_rows: tl.tensor,  # out: [TAPS, rows]
    output_rows: tl.tensor,  # out: [TAPS, rows]
    rows: tl.int64,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program lists one tap's pairs in `BLOCK` rows. A prefix sum gives each its slot."""
    row = block(0, BLOCK)
    tap = program(1)
    input_row = tl.load(table + row * TAPS + tap, mask=row < rows, other=-1)
    is_pair = input_row >= 0
    block_end = tl.load(block_ends + program(0) * TAPS + tap)
    first_slot = block_end - tl.sum(is_pair.to(tl.int32))
    slot = tap * rows + first_slot + tl.cumsum(is_pair.to(tl.int32), axis=0) - 1
    tl.store(input_rows + slot, input_row, mask=is_pair)
    tl.store(output_rows + slot, row.to(tl.int32), mask=is_pair)
    tl.store(counts + tap, block_end, mask=program(0) == tl.num_programs(0) - 1)
