"""Cuts the voxels of each window into sets of one size, so that attention runs on all windows in one call.

A window of N voxels gets ceil(N / size) sets, over whose slots its voxels are spread evenly. So some slots repeat the
one before them, and are masked.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pcdet.ops.transfers import constant
from pcdet.ops.window import opens_run

Cells = tuple[int, int, int]  # along x, y and z


class Sets(NamedTuple):
    """V voxels in S sets of T slots.

    Attributes:
        rows: `[S, T]` int64: the voxel in each slot.
        is_key: `[S, T]` bool: false where a slot repeats the one before it.
        first_slots: `[V]` int64: the first of the `S * T` slots that holds each voxel.
    """

    rows: Tensor
    is_key: Tensor
    first_slots: Tensor


class Partition:
    """Voxels, sorted into the windows of one tiling of the grid. Nothing here reads the device.

    Args:
        frames: `[V]` int64.
        cells: `[V, 3]` int64: x, y and z.
        grid: The grid's size.
        window: A window's size.
        shift: What is added to the cells before they are tiled.
        set_size: The slots of a set.

    Attributes:
        inner: `[V, 3]` int64: each voxel's x, y and z in its window.
        set_count: A scalar on the device: how many sets there are. `sets` needs its value.
    """

    def __init__(self, frames: Tensor, cells: Tensor, grid: Cells, window: Cells, shift: Cells, set_size: int) -> None:
        self._window = window
        self._set_size = set_size
        shifted = cells + constant(shift, like=cells)
        window_size = constant(window, like=cells)
        self.inner = shifted % window_size

        self._windows = frames
        for axis, position in enumerate((shifted // window_size).unbind(1)):
            self._windows = self._windows * ((grid[axis] + shift[axis]) // window[axis] + 1) + position
        # From here on a voxel is known by its place in the order of the windows.
        ordered = self._windows.sort().values
        self._places = torch.arange(len(ordered), device=cells.device)
        self._sizes = torch.searchsorted(ordered, ordered, right=True) - self._places  # right where a window opens
        opens_window = opens_run(ordered)
        self._sets_from_here = -(-self._sizes // set_size) * opens_window
        self.set_count = self._sets_from_here.sum()

    def sets(self, set_count: int) -> tuple[Sets, Sets]:
        """The sets in which y varies slowest, and those in which x does."""
        slots = self._set_size
        first_places = self._places.repeat_interleave(self._sets_from_here, output_size=set_count)[:, None]
        numbers = torch.arange(set_count, device=first_places.device)[:, None]
        numbers_in_window = numbers - (self._sets_from_here.cumsum(0) - self._sets_from_here)[first_places]
        slots_in_window = numbers_in_window * slots + torch.arange(slots, device=numbers.device)
        ranks = slots_in_window * self._sizes[first_places] // (self._sets_from_here[first_places] * slots)

        places = first_places + ranks  # [S, T], and never falling
        is_key = places.diff(dim=1, prepend=places[:, :1] - 1) != 0
        first_slots = torch.searchsorted(places.flatten(), self._places)

        def ordered_by(*axes: int) -> Sets:
            keys = self._windows
            for axis in axes:
                keys = keys * self._window[axis] + self.inner[:, axis]
            order = keys.argsort()
            return Sets(order[places], is_key, torch.empty_like(order).scatter_(0, order, first_slots))

        return ordered_by(1, 0, 2), ordered_by(0, 1, 2)
