"""The active sites of a sparse tensor, and the neighbour tables that start from them."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from pcdet.ops.tables import Neighbours, neighbour_table, output_keys
from pcdet.ops.window import Shape, Window, decode_keys, encode_keys
from pcdet.sparse.row_order import RowOrder


class SparseTensorError(ValueError):
    """A sparse tensor or layer was used inconsistently: a bug in the model, which no retry can cure."""


def as_three_axes(values: Sequence[int], fill: int) -> Shape:
    return (fill,) * (3 - len(values)) + tuple(values)


class Coordinates:
    """An immutable set of sites. Tables are cached by geometry, so none can go stale."""

    def __init__(self, keys: Tensor, spatial_shape: Shape, batch_size: int, order: RowOrder | None = None) -> None:
        self.keys = keys  # [sites] int64, sorted and unique
        self.spatial_shape = spatial_shape
        self.batch_size = batch_size
        self.order = order  # None if the rows are the sites
        self.rows = len(keys if order is None else order.site_of_row)
        self.grid = as_three_axes(spatial_shape, 1)
        self._submanifold: dict[Window, Neighbours] = {}
        self._regular: dict[Window, tuple[Coordinates, Neighbours]] = {}

    @classmethod
    def from_indices(cls, indices: Tensor, spatial_shape: Sequence[int], batch_size: int) -> "Coordinates":
        """Check and sort `indices: [rows, 1 + axes]`, with one host read."""
        shape, batch_size = tuple(int(size) for size in spatial_shape), int(batch_size)
        _check_layout(indices, shape, batch_size)
        batch, *position = indices.long().unbind(1)
        bounds = zip((batch, *position), (batch_size, *shape), strict=True)
        outside = torch.stack([(column < 0) | (column >= size) for column, size in bounds]).any(0)
        z = position[0] if len(shape) == 3 else torch.zeros_like(batch)
        unsorted = encode_keys(batch, z, position[-2], position[-1], as_three_axes(shape, 1))
        keys, rows_by_site = unsorted.sort(stable=True)
        opens_site = keys.diff(prepend=keys[:1] - 1) != 0

        strays, sites, moved = torch.stack([outside.sum(), opens_site.sum(), (keys != unsorted).sum()]).tolist()
        if strays:
            row = int(outside.nonzero()[0])
            raise SparseTensorError(
                f"{strays} of {len(indices)} coordinates are outside the grid: row {row} is "
                f"{indices[row].tolist()}, for batch size {batch_size} and spatial shape {list(shape)}. "
                "Columns are the batch index, then the axes in the order of the spatial shape (z, y, x)."
            )
        if sites == len(keys) and not moved:
            return cls(keys, shape, batch_size)
        site = opens_site.cumsum(0) - 1
        site_of_row, rows_per_site = torch.empty_like(site).scatter_(0, rows_by_site, site), None
        if sites < len(keys):
            rows_per_site = site.new_zeros(sites).scatter_add_(0, site, torch.ones_like(site))
            keys = keys.new_empty(sites).scatter_(0, site, keys)
        return cls(keys, shape, batch_size, RowOrder(rows_by_site, site_of_row, rows_per_site))

    @cached_property
    def indices(self) -> Tensor:
        """int32 `[rows, 1 + axes]`."""
        columns = decode_keys(self.to_rows(self.keys), self.grid).int()
        return columns if len(self.spatial_shape) == 3 else torch.cat([columns[:, :1], columns[:, 2:]], dim=1)

    @property
    def has_duplicates(self) -> bool:
        return self.rows > len(self.keys)

    def to_sites(self, features: Tensor) -> Tensor:
        return features if self.order is None else self.order.to_sites(features)

    def to_rows(self, features: Tensor) -> Tensor:
        return features if self.order is None else self.order.to_rows(features)

    def same_sites(self, other: "Coordinates") -> bool:
        return self is other or (self.spatial_shape == other.spatial_shape and torch.equal(self.keys, other.keys))

    def submanifold(self, window: Window) -> Neighbours:
        """The table from these sites to themselves."""
        if window not in self._submanifold:
            table = neighbour_table(self.keys, self.grid, self.keys, self.grid, window)
            self._submanifold[window] = Neighbours(table, len(table), symmetric=window.taps % 2 == 1)
        return self._submanifold[window]

    def regular(self, window: Window) -> tuple["Coordinates", Neighbours]:
        """Every output site that reads one of these, in sorted order, and the table to them."""
        if window not in self._regular:
            grid, axes = window.output_shape(self.grid), len(self.spatial_shape)
            if min(grid) < 1:
                raise SparseTensorError(
                    f"a kernel of {list(window.kernel[-axes:])} with padding {list(window.padding[-axes:])} "
                    f"does not fit the spatial shape {list(self.spatial_shape)}"
                )
            keys = output_keys(self.keys, self.grid, window)
            neighbours = Neighbours(neighbour_table(self.keys, self.grid, keys, grid, window), len(self.keys))
            self._regular[window] = Coordinates(keys, grid[-axes:], self.batch_size), neighbours
        return self._regular[window]


def _check_layout(indices: Tensor, shape: Shape, batch_size: int) -> None:
    if len(shape) not in (2, 3) or min(shape) < 1 or batch_size < 1:
        problem = f"got spatial shape {list(shape)} and batch size {batch_size}"
        raise SparseTensorError(f"a sparse tensor needs two or three axes, and positive sizes: {problem}")
    if batch_size * math.prod(shape) >= 1 << 62 or max(shape) >= 1 << 31:
        raise SparseTensorError(f"the grid {list(shape)} is too large: the limits are 2^31 a side and 2^62 cells")
    if indices.ndim != 2 or indices.shape[1] != 1 + len(shape):
        expected = f"[rows, {1 + len(shape)}] (the batch index, then each axis)"
        raise SparseTensorError(f"indices must have shape {expected}, not {list(indices.shape)}")
    if indices.is_floating_point():
        raise SparseTensorError(f"indices must be integers, not {indices.dtype}: convert them with .int()")
