"""Searches in boxes, cubes and lists by brute force. `pcdet.ops.regions` describes their arguments."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from pcdet.ops.reference.neighbours import PAIRS_AT_ONCE, in_frame, squared_distances
from pcdet.ops.transfers import constant
from pcdet.ops.window import Shape


def box_query(points: Tensor, starts: Tensor, regions: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """`[B, R, slots]` int32 rows and `[B, R]` counts. A region is a centre, half sizes, a cosine and a sine."""
    is_own = in_frame(points, starts)[:, None]
    rows = torch.arange(len(points), device=points.device)
    found = []
    counts = []
    for some_regions in regions.split(_at_once(is_own.numel()), dim=1):
        x, y, z = (points - some_regions[..., None, :3]).unbind(3)
        half_length, half_width, half_height, cos, sin = some_regions[..., 3:, None].unbind(2)
        in_footprint = ((x * cos + y * sin).abs() <= half_length) & ((y * cos - x * sin).abs() <= half_width)
        hits = is_own & in_footprint & (z.abs() <= half_height)

        slot = (hits.cumsum(2) - 1).where(hits, slots).clamp(max=slots)  # a spare slot takes the rest
        listed = slot.new_full((*hits.shape[:2], slots + 1), -1).scatter_(2, slot, rows.expand_as(hits))
        found.append(listed[..., :slots])
        counts.append(hits.sum(2))
    return torch.cat(found, dim=1).int(), torch.cat(counts, dim=1).int()


def first_in_cells(points: Tensor, starts: Tensor, centres: Tensor, reach: float, cells: Shape) -> Tensor:
    """`[B, Q, all cells]` int32 rows."""
    is_own = in_frame(points, starts)[:, None]
    rows = torch.arange(len(points), device=points.device)
    cell_count = math.prod(cells)
    cell_sizes = constant([2 * reach] * 3, like=points) / constant(cells, like=points)
    found = []
    for some_centres in centres.split(_at_once(is_own.numel()), dim=1):
        offsets = points - some_centres[:, :, None]
        hits = is_own & (offsets.abs() <= reach).all(3)
        x, y, z = ((offsets + reach) / cell_sizes).floor().unbind(3)
        cell = ((x * cells[1] + y) * cells[2] + z).clamp(0, cell_count - 1).where(hits, cell_count).long()

        first = cell.new_full((*hits.shape[:2], cell_count + 1), -1)  # a spare cell takes the rest
        first.scatter_reduce_(2, cell, rows.expand_as(hits), "amin", include_self=False)
        found.append(first[..., :cell_count])
    return torch.cat(found, dim=1).int()


def three_nearest(points: Tensor, lists: Tensor, queries: Tensor, list_numbers: Tensor) -> Tensor:
    """`[N, 3]` int32 rows, with -1 where a list has fewer than three."""
    points = pad(points, (0, 0, 0, 1), value=torch.inf)  # row -1
    lists = pad(lists, (0, 3), value=-1)
    at_once = _at_once(lists.shape[1])
    found = []
    for some_queries, numbers in zip(queries.split(at_once), list_numbers.split(at_once), strict=True):
        rows = lists[numbers]
        distances, places = squared_distances(points[rows], some_queries[:, None]).sort(stable=True)
        found.append(rows.gather(1, places[:, :3]).where(distances[:, :3].isfinite(), -1))
    return torch.cat(found)


def _at_once(pairs_for_each: int) -> int:
    """How many queries to serve at once."""
    return 1 + PAIRS_AT_ONCE // max(1, pairs_for_each)
