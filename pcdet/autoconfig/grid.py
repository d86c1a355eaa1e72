"""Chooses the range and the voxel size, so that a step takes as long for a room as for a harbour."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pcdet.autoconfig.data_facts import DataFacts
from pcdet.checks.subsampling import thin
from pcdet.checks.survey import count_voxels
from pcdet.ops import VoxelGrid
from pcdet.structures.geometry import Array

_FEW_LABELS = 200  # too few to show where objects can be
_COMMON_SHARE = 0.05  # of the labels; a rarer class does not decide the voxel size
_CELL_GROWTH = 1.15  # each time that there are too many voxels


class GridBudget(NamedTuple):
    """The limits on the grid of one kind of network.

    Attributes:
        bev_cells: The most cells seen from above.
        voxels: The most occupied voxels in a usual frame.
        cells_per_width: Across the narrowest common class. Finer than this gains little.
        depth: The cells along z.
        multiple: What the network needs the cells along x and y to be a multiple of.
        stride: How many cells one cell of the head's map covers, along x or y.
    """

    bev_cells: int
    voxels: int
    cells_per_width: int
    depth: int
    multiple: int
    stride: int


# By the model's size and its encoder.
BUDGETS = {
    ("small", "voxels"): GridBudget(640**2, voxels=14_000, cells_per_width=8, depth=24, multiple=16, stride=4),
    ("base", "voxels"): GridBudget(1536**2, voxels=80_000, cells_per_width=16, depth=40, multiple=16, stride=8),
    ("small", "pillars"): GridBudget(256**2, voxels=8_000, cells_per_width=4, depth=1, multiple=8, stride=2),
    ("base", "pillars"): GridBudget(512**2, voxels=30_000, cells_per_width=6, depth=1, multiple=8, stride=2),
}


def choose_grid(facts: DataFacts, class_sizes: Mapping[str, Array], budget: GridBudget) -> tuple[VoxelGrid, int]:
    """Find the finest grid over the objects that is within the budget.

    Args:
        facts: The data.
        class_sizes: Each class's median length, width and height.
        budget: The limits.

    Returns:
        The grid, and a cap on its voxels in training that no sampled scan reaches.
    """
    low, high = object_extent(facts)
    narrowest_side = min(class_sizes[name][:2].min() for name in common_classes(facts, class_sizes))
    finest_useful = narrowest_side / budget.cells_per_width
    finest_affordable = math.sqrt(np.prod((high - low)[:2]) / budget.bev_cells)
    cell_size = max(finest_useful, finest_affordable)
    while True:
        grid = _grid_over(low, high, cell_size, budget)
        voxel_counts = [count_voxels(cloud, grid) for cloud in facts.clouds]
        if np.median(voxel_counts) <= budget.voxels:
            break
        cell_size *= _CELL_GROWTH

    room_for_gt_sampling = budget.voxels / 2
    return grid, int(round_up(1.3 * max(voxel_counts) + room_for_gt_sampling))


def common_classes(facts: DataFacts, class_sizes: Mapping[str, Array]) -> list[str]:
    """The classes that have a say in the voxel size."""
    common = [name for name in class_sizes if np.mean(facts.gt_boxes.names == name) >= _COMMON_SHARE]
    return common or list(class_sizes)


def object_extent(facts: DataFacts) -> tuple[Array, Array]:
    """The lowest and the highest corner of where objects are."""
    boxes = facts.gt_boxes.boxes
    usual_length = np.median(boxes[:, 3:5].max(1))
    margins = np.column_stack([np.full((len(boxes), 2), usual_length), boxes[:, 5] / 2])
    low = np.quantile(boxes[:, :3] - margins, 0.004, axis=0, method="lower")
    high = np.quantile(boxes[:, :3] + margins, 0.996, axis=0, method="higher")

    if len(boxes) < _FEW_LABELS:
        xy = np.concatenate([thin(cloud, 5000)[:, :2] for cloud in facts.clouds])
        scanned_low, scanned_high = np.quantile(xy, [0.02, 0.98], axis=0)
        low[:2] = np.minimum(low[:2], scanned_low)
        high[:2] = np.maximum(high[:2], scanned_high)

    usual_height = np.median(boxes[:, 5])
    low[2] -= usual_height / 4
    high[2] += usual_height / 4

    # An axis on which objects lie on both sides of the origin becomes symmetric, so that it can be flipped.
    for axis in (0, 1):
        nearer_end = min(-low[axis], high[axis])
        further_end = max(-low[axis], high[axis])
        if nearer_end > further_end / 3:
            low[axis] = -further_end
            high[axis] = further_end
    return low, high


def _grid_over(low: Array, high: Array, cell_size: float, budget: GridBudget) -> VoxelGrid:
    """A grid with round numbers that is centred on the region between two corners, and covers it."""
    extent = high - low
    side = round_up(cell_size)
    voxel_size = np.array([side, side, round_up(extent[2] / budget.depth)])
    bev_cells = np.ceil(extent[:2] / side / budget.multiple) * budget.multiple
    grid_extent = np.append(bev_cells, budget.depth) * voxel_size

    digits = 1 - math.floor(math.log10(voxel_size.min()))
    start = ((low + high - grid_extent) / 2).round(digits)
    point_range = np.append(start, start + grid_extent).round(digits)
    return VoxelGrid(tuple(point_range.tolist()), tuple(voxel_size.tolist()))


def round_up(value: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    units = math.ceil(value / unit - 1e-9)
    return float(f"{units * unit:.2g}")
