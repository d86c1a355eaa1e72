"""Chooses a grid on which the user's objects look like those that the starter model knows."""

from collections.abc import Mapping

import numpy as np

from pcdet.autoconfig.data_facts import DataFacts
from pcdet.autoconfig.grid import common_classes, object_extent, round_up
from pcdet.checks.survey import count_voxels
from pcdet.ops import VoxelGrid
from pcdet.structures.geometry import Array

_STARTER_VOXEL = 0.1  # metres
# The length, width and height of a car, a pedestrian and a cyclist.
_STARTER_SIZES = np.array([[4.4, 1.8, 1.6], [0.8, 0.7, 1.7], [1.8, 0.7, 1.7]])
_SAME_SCALE = (0.6, 2.5)  # within these multiples of such a size, as buses are, objects keep the starter's voxels
_MOST_VOXELS = 100_000  # in a usual frame
_MOST_CELLS = 8000  # along an axis
_CELL_GROWTH = 1.15  # each time that there are too many voxels


def choose_starter_grid(facts: DataFacts, class_sizes: Mapping[str, Array]) -> tuple[VoxelGrid, int]:
    """Find a grid of cubes over the objects. The model is sparse throughout, so empty cells cost nothing.

    Args:
        facts: The data.
        class_sizes: Each class's median length, width and height.

    Returns:
        The grid, and the voxels in a usual frame.
    """
    low, high = object_extent(facts)
    scale = min(_scale_of(class_sizes[name]) for name in common_classes(facts, class_sizes))
    if _SAME_SCALE[0] <= scale <= _SAME_SCALE[1]:
        scale = 1
    side = max(scale * _STARTER_VOXEL, (high - low).max() / _MOST_CELLS)
    while True:
        grid = _cubes_over(low, high, round_up(side))
        voxels = int(np.median([count_voxels(cloud, grid) for cloud in facts.clouds]))
        if voxels <= _MOST_VOXELS:
            return grid, voxels
        side *= _CELL_GROWTH


def _scale_of(size: Array) -> float:
    """How many times as large an object is as the starter's class whose proportions are most like its own."""
    log_ratios = np.log(np.append(np.sort(size[:2])[::-1], size[2]).clip(min=1e-6) / _STARTER_SIZES)
    return float(np.exp(log_ratios[log_ratios.std(1).argmin()].mean()))


def _cubes_over(low: Array, high: Array, side: float) -> VoxelGrid:
    """The region between two corners, grown to whole blocks of four cells, so that a symmetric range stays so."""
    block = 4 * side
    bounds = np.append(np.floor(low / block), np.ceil(high / block)) * block
    return VoxelGrid(tuple(float(f"{bound:.8g}") + 0 for bound in bounds), (side, side, side))
