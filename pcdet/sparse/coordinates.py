"""The active sites of a sparse tensor, and the neighbour tables that start from them.

A user's *rows* may come in any order, and several may lie on one cell. The operators work on *sites*, which are
sorted and unique. `Coordinates` knows both, and moves features between them. `pcdet.ops.window` explains the keys.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from pcdet.ops.tables import Neighbours, covered_keys, neighbour_table, output_keys
from pcdet.ops.window import Shape, Window, decode_keys, encode_keys, opens_run
from pcdet.sparse.row_order import RowOrder

_CELL_LIMIT = 1 << 62  # of a whole batch, because keys are int64
_SIDE_LIMIT = 1 << 31  # of one axis, because indices are int32


class SparseTensorError(ValueError):
    """A sparse tensor or layer was used inconsistently: a bug in the model, which no retry can cure."""


def as_three_axes(values: Sequence[int], fill: int) -> Shape:
    """Values for z, y and x. If there are fewer, the first get `fill`."""
    missing = 3 - len(values)
    return (fill,) * missing + tuple(values)


class Coordinates:
    """An immutable set of sites, shared by all tensors that lie on it.

    It caches its neighbour tables by window. So layers share a table without being told to, and none can go stale.

    Attributes:
        keys: int64 `[sites]`, sorted and unique.
        spatial_shape: The grid in cells, by (z,) y, x.
        batch_size: The number of frames.
        order: How the rows map to the sites, or None if the rows are the sites.
        rows: The number of rows.
        grid: `spatial_shape` with three axes, as the operators take it.
    """

    def __init__(self, keys: Tensor, spatial_shape: Shape, batch_size: int, order: RowOrder | None = None) -> None:
        self.keys = keys
        self.spatial_shape = spatial_shape
        self.batch_size = batch_size
        self.order = order
        if order is None:
            self.rows = keys.shape[0]
        else:
            self.rows = order.site_of_row.shape[0]
        self.grid = as_three_axes(spatial_shape, 1)
        self._submanifold: dict[Window, Neighbours] = {}
        self._regular: dict[Window, tuple[Coordinates, Neighbours]] = {}

    @classmethod
    def from_indices(cls, indices: Tensor, spatial_shape: Sequence[int], batch_size: int) -> "Coordinates":
        """Check and sort the rows' positions, with one host read.

        Args:
            indices: Integers `[rows, 1 + axes]`: the batch index, then (z,) y, x.
            spatial_shape: The grid in cells, by (z,) y, x.
            batch_size: The number of frames.

        Raises:
            SparseTensorError: If the arguments do not fit together, or a row is outside the grid.
        """
        shape = tuple(int(size) for size in spatial_shape)
        batch_size = int(batch_size)
        _check_layout(indices, shape, batch_size)

        columns = indices.long().unbind(1)
        is_outside = _is_outside(columns, (batch_size, *shape))
        row_keys = _keys_of_rows(columns, shape)
        keys, rows_by_site = row_keys.sort(stable=True)
        opens_site = opens_run(keys)

        # One tensor for the three counts, because each read waits for the GPU.
        counts = torch.stack([is_outside.sum(), opens_site.sum(), (keys != row_keys).sum()])
        outside_count, site_count, moved_count = counts.tolist()
        is_exporting = torch.compiler.is_exporting()  # then nothing is known of the rows, and the graph serves any
        if not is_exporting and outside_count:
            row = int(is_outside.nonzero()[0])
            raise SparseTensorError(
                f"{outside_count} of {len(indices)} coordinates are outside the grid: row {row} is "
                f"{indices[row].tolist()}, for batch size {batch_size} and spatial shape {list(shape)}. "
                "Columns are the batch index, then the axes in the order of the spatial shape (z, y, x)."
            )
        has_duplicates = is_exporting or site_count < len(keys)
        if not has_duplicates and moved_count == 0:
            return cls(keys, shape, batch_size)

        site_of_key = opens_site.cumsum(0) - 1
        site_of_row = torch.empty_like(site_of_key).scatter_(0, rows_by_site, site_of_key)
        rows_per_site = None
        if has_duplicates:  # by scattering, because `unique` would read the device again
            rows_per_site = site_of_key.new_zeros(site_count).scatter_add_(0, site_of_key, torch.ones_like(site_of_key))
            keys = keys.new_empty(site_count).scatter_(0, site_of_key, keys)
        return cls(keys, shape, batch_size, RowOrder(rows_by_site, site_of_row, rows_per_site))

    @cached_property
    def indices(self) -> Tensor:
        """int32 `[rows, 1 + axes]`: the batch index, then (z,) y, x. Layers need only keys, so it is made on demand."""
        columns = decode_keys(self.to_rows(self.keys), self.grid).int()
        axes = len(self.spatial_shape)
        if axes == 3:
            return columns
        return torch.cat([columns[:, :1], columns[:, -axes:]], dim=1)

    @property
    def has_duplicates(self) -> bool:
        """Whether any two rows share a site."""
        return self.order is not None and self.order.rows_per_site is not None

    def to_sites(self, features: Tensor) -> Tensor:
        """`[rows, C]` -> `[sites, C]`: the mean of each site's rows."""
        if self.order is None:
            return features
        return self.order.to_sites(features)

    def to_rows(self, features: Tensor) -> Tensor:
        """`[sites, ...]` -> `[rows, ...]`: each row gets its site's values."""
        if self.order is None:
            return features
        return self.order.to_rows(features)

    def same_sites(self, other: "Coordinates") -> bool:
        """Whether both have the same active sites in the same grid, whatever the order of their rows."""
        if self is other:  # the usual case, which needs no host read
            return True
        return self.spatial_shape == other.spatial_shape and torch.equal(self.keys, other.keys)

    def submanifold(self, window: Window) -> Neighbours:
        """The table `[sites, taps]` from these sites to themselves, for a centred `window`."""
        if window not in self._submanifold:
            table = neighbour_table(self.keys, self.grid, self.keys, self.grid, window)
            is_odd_on_every_axis = window.taps % 2 == 1
            self._submanifold[window] = Neighbours(table, table.shape[0], symmetric=is_odd_on_every_axis)
        return self._submanifold[window]

    def regular(self, window: Window) -> tuple["Coordinates", Neighbours]:
        """The sorted output sites whose `window` covers one of these, and their table `[output sites, taps]`.

        Raises:
            SparseTensorError: If the window is larger than the padded grid.
        """
        if window not in self._regular:
            self._regular[window] = self._build_regular(window)
        return self._regular[window]

    def transposed(self, window: Window) -> tuple["Coordinates", Neighbours]:
        """Like `regular`, for a transposed convolution: the outputs are all cells that a site's window covers.

        Raises:
            SparseTensorError: If the padding leaves no output grid.
        """
        axes = len(self.spatial_shape)
        out_grid = window.input_shape(self.grid)
        if min(out_grid) < 1:
            raise SparseTensorError(
                f"a padding of {list(window.padding[-axes:])} leaves nothing of the shape {list(self.spatial_shape)}"
            )
        out_keys = covered_keys(self.keys, self.grid, window)
        backwards = Neighbours(neighbour_table(out_keys, out_grid, self.keys, self.grid, window), len(out_keys))
        return Coordinates(out_keys, out_grid[-axes:], self.batch_size), backwards.transposed

    def _build_regular(self, window: Window) -> tuple["Coordinates", Neighbours]:
        axes = len(self.spatial_shape)
        out_grid = window.output_shape(self.grid)
        if min(out_grid) < 1:
            raise SparseTensorError(
                f"a kernel of {list(window.kernel[-axes:])} with padding {list(window.padding[-axes:])} "
                f"does not fit the spatial shape {list(self.spatial_shape)}"
            )
        out_keys = output_keys(self.keys, self.grid, window)
        table = neighbour_table(self.keys, self.grid, out_keys, out_grid, window)
        outputs = Coordinates(out_keys, out_grid[-axes:], self.batch_size)
        return outputs, Neighbours(table, self.keys.shape[0])


def _check_layout(indices: Tensor, shape: Shape, batch_size: int) -> None:
    """The checks that need no look at the values, and so no host read."""
    if len(shape) not in (1, 2, 3) or min(shape) < 1 or batch_size < 1:
        problem = f"got spatial shape {list(shape)} and batch size {batch_size}"
        raise SparseTensorError(f"a sparse tensor needs one to three axes, and positive sizes: {problem}")
    if batch_size * math.prod(shape) >= _CELL_LIMIT or max(shape) >= _SIDE_LIMIT:
        raise SparseTensorError(f"the grid {list(shape)} is too large: the limits are 2^31 a side and 2^62 cells")
    if indices.ndim != 2 or indices.shape[1] != 1 + len(shape):
        expected = f"[rows, {1 + len(shape)}] (the batch index, then each axis)"
        raise SparseTensorError(f"indices must have shape {expected}, not {list(indices.shape)}")
    if indices.is_floating_point():
        raise SparseTensorError(f"indices must be integers, not {indices.dtype}: convert them with .int()")


def _is_outside(columns: Sequence[Tensor], sizes: Shape) -> Tensor:
    """bool `[rows]`: whether any column of the row is negative, or reaches that column's size."""
    by_column = [(column < 0) | (column >= size) for column, size in zip(columns, sizes, strict=True)]
    return torch.stack(by_column).any(0)


def _keys_of_rows(columns: Sequence[Tensor], shape: Shape) -> Tensor:
    """int64 `[rows]`, from the columns of the indices. A grid with fewer axes lies at 0 on the first ones."""
    batch, *position = columns
    zeros = [torch.zeros_like(batch) for _ in range(3 - len(shape))]
    z, y, x = *zeros, *position
    return encode_keys(batch, z, y, x, as_three_axes(shape, 1))
