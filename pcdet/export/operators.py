"""pcdet's operators in terms that standard ONNX has, for one frame.

Each function is traced in place of the operator of its name, and gives what that gives. No loop here depends on the
data, and no branch. The one exception, greedy suppression, is a `Loop` node.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pcdet.ops.reference.boxes import nearby_pairs, overlaps_too_much
from pcdet.ops.window import Shape, Window, opens_run

_MOST_BLOCKS = 1 << 18  # of the index that a search starts from
_TAPS_AT_ONCE = 9  # their rows are gathered side by side
_PAST_ALL_KEYS = 1 << 62


def voxelize(
    points: Tensor, low: Tensor, size: Tensor, cells: Shape, max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the points by cell, and gathers each voxel's first ones. The points are finite."""
    position = ((points[:, :3] - low) / size).floor()
    [inside] = ((position >= 0) & (position < low.new_tensor(cells))).all(1).nonzero(as_tuple=True)
    x, y, z = position[inside].long().unbind(1)
    keys, order = ((z * cells[1] + y) * cells[0] + x).sort(stable=True)
    order = inside[order]

    [starts] = opens_run(keys).nonzero(as_tuple=True)
    ends = torch.cat([starts, starts.new_ones(1) * keys.shape[0]])[1:]
    first_points, by_appearance = order[starts].sort()
    [opened] = (torch.arange(first_points.shape[0]) < max_voxels).nonzero(as_tuple=True)
    torch._check(opened.shape[0] > 0)  # BatchNorm asks, and a tracer cannot tell
    starts = starts[by_appearance[opened]]
    counts = (ends[by_appearance[opened]] - starts).clamp(max=max_points)

    slots = torch.arange(max_points)
    is_point = slots < counts[:, None]
    voxels = points[order[(starts[:, None] + slots) * is_point]] * is_point[..., None]
    return voxels, position[first_points[opened]].flip(1).int(), counts.int()


def output_keys(keys: Tensor, shape: Shape, window: Window) -> Tensor:
    """Along each axis an input reaches a few outputs. Their combinations are the candidates."""
    candidates = torch.zeros_like(keys)[:, None]
    is_reached = candidates == 0
    for position, size, kernel, stride, padding, dilation in zip(
        _positions(keys, shape), window.output_shape(shape), *window, strict=True
    ):
        span = dilation * (kernel - 1) + 1
        outputs = (position + padding) // stride - torch.arange(math.ceil(span / stride))
        offsets = position + padding - outputs * stride
        is_valid = (outputs >= 0) & (outputs < size) & (offsets < span) & (offsets.fmod(dilation) == 0)
        candidates = (candidates[:, :, None] * size + outputs[:, None]).flatten(1)
        is_reached = (is_reached[:, :, None] & is_valid[:, None]).flatten(1)
    ordered = candidates[is_reached].sort().values
    return ordered[opens_run(ordered)]


def neighbour_table(keys: Tensor, shape: Shape, out_keys: Tensor, out_shape: Shape, window: Window) -> Tensor:
    """One search for each line of taps along x. The line's other cells follow it in the sorted keys."""
    inputs = []
    is_inside = []
    for position, size, kernel, stride, padding, dilation in zip(
        _positions(out_keys, out_shape), shape, *window, strict=True
    ):
        inputs.append(position * stride + (torch.arange(kernel) * dilation - padding))
        is_inside.append((inputs[-1] >= 0) & (inputs[-1] < size))
    z, y, x = inputs
    wanted = (z[:, :, None] * shape[1] + y[:, None]).flatten(1) * shape[2] + x[:, :1]
    is_line_inside = (is_inside[0][:, :, None] & is_inside[1][:, None]).flatten(1)

    padded, cursor = _search(keys, wanted, math.prod(shape))
    taps = []
    for step in range(window.dilation[2] * (window.kernel[2] - 1) + 1):
        is_found = _at(padded, cursor) == wanted + step
        if step % window.dilation[2] == 0:
            taps.append(cursor.where(is_found, -1))
        cursor = cursor + is_found.long()
    is_tap_inside = is_line_inside[:, :, None] & is_inside[2][:, None]
    return torch.stack(taps, dim=2).where(is_tap_inside, -1).flatten(1).int()


def transpose_table(table: Tensor, input_rows: int) -> Tensor:
    """The absent pairs all go to a spare row."""
    output_rows = torch.arange(table.shape[0], dtype=torch.int32)[:, None].expand_as(table)
    transposed = table.new_full((input_rows + 1, table.shape[1]), -1)
    return transposed.scatter(0, table.long() + 1, output_rows)[1:]


def _search(keys: Tensor, wanted: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """The sorted `keys` with padding, and the first row in them that is not below each of `wanted`.

    Counts by block of cells say where each block's keys begin, so a binary search is needed only within a block. That
    has a fixed number of steps, however many keys there are.
    """
    steps = max(0, math.ceil(math.log2(cells / _MOST_BLOCKS)))
    block = 1 << steps
    counts = keys.new_zeros(cells // block + 2).scatter_add(0, keys // block + 1, torch.ones_like(keys))
    cursor = _at(counts.cumsum(0), wanted.clamp(0, cells) // block)
    padded = torch.cat([keys, keys.new_full((block,), _PAST_ALL_KEYS)])
    for step in reversed(range(steps)):
        is_below = _at(padded, cursor + ((1 << step) - 1)) < wanted
        cursor = cursor + is_below.long() * (1 << step)
    return padded, cursor


def convolve(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """One matrix product for several taps. In ONNX as in torch, row -1 is the last, which is made of zeros."""
    padded = pad(features, (0, 0, 0, 1))
    products = [
        padded[rows].flatten(1) @ matrices.flatten(0, 1)
        for rows, matrices in zip(table.split(_TAPS_AT_ONCE, 1), weight.split(_TAPS_AT_ONCE), strict=True)
    ]
    return sum(products[1:], products[0])


def box_query(points: Tensor, starts: Tensor, regions: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """Lists the pairs of a region and a point that are near each other, and tests only those."""
    [frame_regions] = regions
    reach = frame_regions[:, 3:4] + frame_regions[:, 4:5]
    is_near = (points[:, 0] - frame_regions[:, 0:1]).abs() <= reach
    is_near = is_near & ((points[:, 1] - frame_regions[:, 1:2]).abs() <= reach)
    owners, rows = is_near.nonzero(as_tuple=True)
    x, y, z = (points[rows] - frame_regions[owners][:, :3]).unbind(1)
    half_length, half_width, half_height, cos, sin = frame_regions[owners][:, 3:].unbind(1)
    in_footprint = ((x * cos + y * sin).abs() <= half_length) & ((y * cos - x * sin).abs() <= half_width)
    [inside] = (in_footprint & (z.abs() <= half_height)).nonzero(as_tuple=True)

    counts = owners.new_zeros(frame_regions.shape[0]).scatter_add(0, owners[inside], torch.ones_like(inside))
    places = (counts.cumsum(0) - counts)[:, None] + torch.arange(slots)
    is_listed = torch.arange(slots) < counts[:, None]
    listed = _at(pad(rows[inside], (0, 1)), places * is_listed).where(is_listed, -1)
    return listed[None].int(), counts[None].int()


def nms_sorted(boxes: Tensor, counts: Tensor, threshold: float) -> Tensor:
    """Lists the pairs that overlap too much, in all groups, and then settles them together."""
    groups, places, _ = boxes.shape
    is_box = torch.arange(places) < counts[:, None]
    pairs = []
    for group in range(groups):
        [rows] = is_box[group].nonzero(as_tuple=True)
        pairs.append(nearby_pairs(boxes[group][rows]) + group * places)
    better, worse = torch.cat(pairs).unbind(1)
    all_boxes = boxes.flatten(0, 1)
    [close] = overlaps_too_much(all_boxes[better], all_boxes[worse], threshold).nonzero(as_tuple=True)
    return torch.ops.pcdet_export.survivors(is_box.flatten(), better[close], worse[close]).view(groups, places)


@torch.library.custom_op("pcdet_export::survivors", mutates_args=())
def _survivors(is_box: Tensor, better: Tensor, worse: Tensor) -> Tensor:
    """bool `[N]`: a box survives unless a better one that survives overlaps it. Each round settles further boxes."""
    survives = is_box
    while True:
        blows = torch.zeros(len(is_box)).scatter_add(0, worse, survives[better].float())
        settled = is_box & (blows == 0)
        if torch.equal(settled, survives):
            return settled
        survives = settled


@_survivors.register_fake
def _fake_survivors(is_box: Tensor, better: Tensor, worse: Tensor) -> Tensor:
    return torch.empty_like(is_box)


def _positions(keys: Tensor, shape: Shape) -> list[Tensor]:
    """z, y and x, each `[N, 1]`."""
    lines = keys[:, None] // shape[2]
    return [lines // shape[1], lines.fmod(shape[1]), keys[:, None].fmod(shape[2])]


def _at(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]` for `values: [N]`, by the operator that onnxruntime is quickest at."""
    return values.gather(0, rows.flatten()).view_as(rows)


STAND_INS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (voxelize, output_keys, neighbour_table, transpose_table, convolve, box_query, nms_sorted)
}
