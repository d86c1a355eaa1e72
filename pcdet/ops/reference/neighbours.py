"""Sampling, neighbour queries and grouping by brute force. `pcdet.ops.neighbours` describes their arguments."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pcdet.ops.reference.tables import keys_within
from pcdet.ops.window import Shape

PAIRS_AT_ONCE = 1 << 22  # bounds the temporaries


def farthest_points(points: Tensor, starts: Tensor, count: int, lowest_row_wins: bool) -> Tensor:
    """`[B, count]` int32 rows. Once a frame's points are used up, its first one repeats."""
    points = pad(points, (0, 0, 0, 1))  # so that there is a row to point at
    # Each point's squared distance to the nearest chosen one. With -1, those of other frames are never chosen.
    nearest = torch.where(in_frame(points, starts), torch.inf, -1)
    rows = torch.arange(len(points), device=points.device) - starts[:-1, None]
    reversed_bits = sum(((rows >> bit) & 1) << (9 - bit) for bit in range(10))
    if lowest_row_wins:
        reversed_bits = torch.zeros_like(rows)
    chosen = []
    for _ in range(count):
        is_farthest = nearest == nearest.amax(1, keepdim=True)
        farthest = torch.where(is_farthest, reversed_bits, 1024).argmin(1)
        chosen.append(farthest)
        nearest = nearest.minimum(squared_distances(points, points[farthest, None]))
    has_points = starts.diff()[:, None] > 0
    return torch.stack(chosen, dim=1).where(has_points, -1).int()


def ball_query(points: Tensor, starts: Tensor, centres: Tensor, radius: float, slots: int) -> Tensor:
    """`[B, Q, slots]` int32 rows, from the distance of every centre to every point."""
    is_own = in_frame(points, starts)[:, None]
    rows = torch.arange(len(points), device=points.device)
    centres_at_once = 1 + PAIRS_AT_ONCE // max(1, is_own.numel())
    found = []
    for some_centres in centres.split(centres_at_once, dim=1):
        is_near = squared_distances(points, some_centres[:, :, None]) < radius**2
        found.append(_first_hits(is_own & is_near, rows, slots))
    return torch.cat(found, dim=1)


def voxel_query(
    keys: Tensor, shape: Shape, points: Tensor, cells: Tensor, centres: Tensor, reach: Shape, radius: float, slots: int
) -> Tensor:
    """`[Q, slots]` int32 rows, from a binary search for every cell around each centre's."""
    steps = [torch.arange(-extent, extent + 1, device=keys.device) for extent in reach]
    offsets = [axis.flatten() for axis in torch.meshgrid(*steps, indexing="ij")]
    # A search can end one past the last key. What it finds there equals no wanted key, not even -1.
    padded_keys = pad(keys, (0, 1), value=-2)
    padded_points = pad(points, (0, 0, 0, 1))

    centres_at_once = 1 + PAIRS_AT_ONCE // len(offsets[0])
    found = []
    for some_cells, some_centres in zip(cells.split(centres_at_once), centres.split(centres_at_once), strict=True):
        frame, *cell = some_cells[..., None].unbind(1)
        around = [position + offset for position, offset in zip(cell, offsets, strict=True)]
        wanted = keys_within(frame, around, shape)
        rows = torch.searchsorted(keys, wanted)
        is_active = padded_keys[rows] == wanted
        is_near = squared_distances(padded_points[rows], some_centres[:, None]) <= radius**2
        found.append(_first_hits(is_active & is_near, rows, slots))
    return torch.cat(found)


def gather_rows(features: Tensor, rows: Tensor) -> Tensor:
    """`[N, C]` at int32 `[M]` -> `[M, C]`, with zeros for -1."""
    return pad(features, (0, 0, 1, 0)).index_select(0, rows + 1)


def sum_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """`[M, C]` -> `[count, C]`, the transpose of `gather_rows`. It sorts: on a GPU, adding in place has no order."""
    widened = values.to(torch.promote_types(values.dtype, torch.float32))
    if rows.device.type not in ("cpu", "cuda"):  # such as Apple's GPUs, which lack `segment_reduce`
        return widened.new_zeros(count + 1, values.shape[1]).index_add_(0, rows + 1, widened)[1:].to(values.dtype)
    sorted_rows, order = rows.long().sort(stable=True)
    starts = torch.searchsorted(sorted_rows, torch.arange(-1, count + 1, device=rows.device))
    sums = torch.segment_reduce(widened[order], "sum", lengths=starts.diff(), unsafe=True)
    return sums[1:].to(values.dtype)  # the first is that of row -1


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Added in the kernels' order, so that a point at the very radius falls on the same side."""
    x, y, z = (a - b).square().unbind(-1)
    return x + y + z


def in_frame(points: Tensor, starts: Tensor) -> Tensor:
    """`[B, P]` bool: whether a point belongs to a frame."""
    rows = torch.arange(len(points), device=points.device)
    return (rows >= starts[:-1, None]) & (rows < starts[1:, None])


def _first_hits(hits: Tensor, rows: Tensor, slots: int) -> Tensor:
    """The `rows` of the first `hits` along the last axis, filled up with the very first."""
    slot = (hits.cumsum(-1) - 1).where(hits, slots).clamp(max=slots)  # a spare slot takes the rest
    found = slot.new_full((*hits.shape[:-1], slots + 1), -1)
    found.scatter_(-1, slot, rows.expand_as(hits))
    found = found[..., :slots]
    return found.where(found >= 0, found[..., :1]).int()
