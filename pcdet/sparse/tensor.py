"""The sparse tensor: features, and the coordinates that they lie on."""

import copy
import math
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pcdet.ops.tables import Neighbours
from pcdet.ops.window import Window
from pcdet.sparse.coordinates import Coordinates, SparseTensorError
from pcdet.sparse.editable_indices import EditableIndices
from pcdet.sparse.single_row import safe_for_batch_norm


class IndicePair(NamedTuple):
    """What a strided or pooling layer did, so that an inverse layer can go back."""

    source: Coordinates
    """The coordinates of the layer's input."""
    target: Coordinates
    """The coordinates of its output."""
    window: Window
    """Its kernel size, stride, padding and dilation."""
    neighbours: Neighbours
    """Its table, `[target sites, taps]`."""


class SparseConvTensor:
    """A batch of grids with one to three axes that holds features only at its active sites.

    The rows may come in any order, and may share a site. The site then stands for their mean, except that the centre
    tap of a submanifold layer reads each row itself. Making a tensor checks and sorts its coordinates, which waits for
    the GPU once. `replace_feature` does not, so use that wherever the coordinates stay.

    `features`, `indices`, `spatial_shape` and `batch_size` may be assigned one after another, or edited in place. They
    have to fit together again by the time that a layer, `dense`, `coalesce` or `+` uses the tensor.

    Args:
        features: `[rows, C]`. There may be no rows.
        indices: Integers `[rows, 1 + axes]`, on the features' device: the batch index, then the cell by (z,) y, x.
        spatial_shape: The grid in cells, by (z,) y, x.
        batch_size: The number of frames.
        grid: spconv's, and has no effect.
        voxel_num: spconv's, and has no effect.
        indice_dict: The `indice_dict` of the tensor that this one continues, if an inverse layer follows.
        benchmark: spconv's, and has no effect.

    Attributes:
        indice_dict: What each earlier strided or pooling layer did, by its `indice_key`.
        grid: As given.
        voxel_num: As given.
        benchmark: As given.

    Raises:
        SparseTensorError: If the shapes or the devices do not fit together, or a row is outside the grid.
    """

    _indices: EditableIndices

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: Mapping[str, IndicePair] | None = None,
        benchmark: bool = False,
    ) -> None:
        self._start(features, Coordinates.from_indices(indices, spatial_shape, batch_size))
        self.indice_dict = dict(indice_dict or {})
        self.grid = grid
        self.voxel_num = voxel_num
        self.benchmark = benchmark

    def _start(self, features: Tensor, coordinates: Coordinates) -> None:
        self._lay_on(coordinates)
        self._features = _checked_features(features)
        self._mismatched_at = ""
        self._check_rows()

    @classmethod
    def _on(cls, features: Tensor, coordinates: Coordinates) -> "SparseConvTensor":
        """A new tensor on coordinates that are checked already, which spares the constructor's host read."""
        tensor = cls.__new__(cls)
        tensor._start(features, coordinates)
        vars(tensor).update(indice_dict={}, grid=None, voxel_num=None, benchmark=False)
        return tensor

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """Make a sparse tensor from a dense one.

        Args:
            x: `[batch, *axes, C]`. The channels come last, as in `dense(channels_first=False)`.

        Returns:
            One row for each cell that has a non-zero channel, sorted by batch, (z,) y and x.
        """
        indices = (x != 0).any(-1).nonzero()
        features = x[indices.unbind(1)]
        return cls(features, indices, spatial_shape=x.shape[1:-1], batch_size=len(x))

    @property
    def features(self) -> Tensor:
        """`[rows, C]`."""
        return safe_for_batch_norm(self._features)

    @features.setter
    def features(self, features: Tensor) -> None:
        self._features = _checked_features(features)
        self._note_any_mismatch()

    @property
    def indices(self) -> Tensor:
        """int32 `[rows, 1 + axes]`: the batch index, then (z,) y, x. It is a copy of what was given or assigned."""
        return self._indices.tensor

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self._indices = self._indices.replaced_by(indices)
        self._note_any_mismatch()

    @property
    def spatial_shape(self) -> list[int]:
        """The grid in cells, by (z,) y, x."""
        return self._spatial_shape

    @spatial_shape.setter
    def spatial_shape(self, spatial_shape: Sequence[int]) -> None:
        self._spatial_shape = [int(size) for size in spatial_shape]

    @property
    def batch_size(self) -> int:
        """The number of frames, including those without an active site."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        self._batch_size = int(batch_size)

    @property
    def spatial_size(self) -> int:
        """The number of cells in one frame's grid, active or not."""
        return math.prod(self.spatial_shape)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """Put other features on the same coordinates. This tensor stays as it is.

        Args:
            feature: `[rows, any channels]`, in the order of this tensor's rows. For other rows, assign the new
                tensor's `indices` next.

        Returns:
            A new tensor, which shares this one's coordinates and neighbour tables.

        Raises:
            SparseTensorError: If the features do not have two axes.
        """
        replaced = self.shadow_copy()
        replaced.features = feature
        return replaced

    def shadow_copy(self) -> "SparseConvTensor":
        """Another tensor with the same features and indices, whose attributes can be assigned on their own.

        Returns:
            The new tensor.
        """
        return copy.copy(self)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        """Keep some rows.

        Args:
            valid_indices: The rows' numbers, or a mask.

        Returns:
            A new tensor, which no inverse layer can follow.
        """
        self._sites()
        features = self._features[valid_indices]
        return SparseConvTensor(features, self.indices[valid_indices], self.spatial_shape, self.batch_size)

    def find_indice_pair(self, key: str | None) -> IndicePair | None:
        """Look up what an earlier strided or pooling layer did.

        Args:
            key: Its `indice_key`.

        Returns:
            The entry of `indice_dict`, or None.
        """
        if key is None:
            return None
        return self.indice_dict.get(key)

    def coalesce(self, how: Literal["sum", "mean"] = "sum") -> "SparseConvTensor":
        """Merge the rows that share a site, and sort them.

        Args:
            how: Whether a site gets the sum or the mean of its rows.

        Returns:
            A tensor with features `[sites, C]`, sorted by batch, (z,) y and x. It is this one, if that is so already.
        """
        if how not in ("sum", "mean"):
            raise ValueError(f"how must be 'sum' or 'mean', not {how!r}")
        sites = self._sites()
        if sites.order is None:
            return self
        if how == "sum":
            features = sites.order.sums(self._features)
        else:
            features = sites.order.to_sites(self._features)
        return self._derive(features, Coordinates(sites.keys, sites.spatial_shape, sites.batch_size))

    def dense(self, channels_first: bool = True) -> Tensor:
        """Make the whole grid, with zeros at inactive sites, and the mean where rows share a site.

        Args:
            channels_first: Whether the channels come before the axes, as torch's convolutions take them.

        Returns:
            `[batch, C, *axes]`, or else `[batch, *axes, C]`.
        """
        sites = self._sites()
        values = sites.to_sites(self._features)
        channels = values.shape[1]
        cells = self.spatial_size
        if channels_first:
            volume = values.new_zeros(self.batch_size, channels, cells)
            frame = sites.keys // cells
            cell = sites.keys % cells
            volume[frame, :, cell] = values
            return volume.view(self.batch_size, channels, *self.spatial_shape)
        volume = values.new_zeros(self.batch_size * cells, channels)
        volume.index_copy_(0, sites.keys, values)  # a key is its cell's number in the whole batch
        return volume.view(self.batch_size, *self.spatial_shape, channels)

    def __add__(self, other: "SparseConvTensor | Tensor | float") -> "SparseConvTensor":
        """Add row by row. For tensors whose active sites differ, see `union`.

        Args:
            other: A sparse tensor with the same coordinates in the same order, or a plain one that broadcasts against
                `[rows, C]`.

        Returns:
            The sum, on this tensor's coordinates.
        """
        if isinstance(other, SparseConvTensor):
            self._check_same_rows(other)
            other = other._features
        return self.replace_feature(self._features + other)

    __radd__ = __add__

    def __copy__(self) -> "SparseConvTensor":
        """With a dict and a list of its own, so that two branches of a model may use one `indice_key`."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self), indice_dict=dict(self.indice_dict), _spatial_shape=list(self._spatial_shape))
        return copied

    def __repr__(self) -> str:
        rows, channels = self._features.shape
        return f"SparseConvTensor({rows} x {channels}, batch_size={self.batch_size}, shape={self.spatial_shape})"

    def _sites(self) -> Coordinates:
        """The coordinates as they are now, for a layer to use."""
        self._check_rows()
        return self._indices.coordinates(self.spatial_shape, self.batch_size)

    def _derive(self, features: Tensor, coordinates: Coordinates) -> "SparseConvTensor":
        """A tensor that continues this one, on other coordinates that are checked already."""
        derived = self.shadow_copy()
        derived._lay_on(coordinates)
        derived.features = features
        return derived

    def _lay_on(self, coordinates: Coordinates) -> None:
        self._indices = EditableIndices(coordinates)
        self.spatial_shape = list(coordinates.spatial_shape)
        self.batch_size = coordinates.batch_size

    def _check_same_rows(self, other: "SparseConvTensor") -> None:
        shares_coordinates = other._sites() is self._sites()  # the usual case, which needs no host read
        if not shares_coordinates and not torch.equal(self.indices, other.indices):
            raise SparseTensorError("only sparse tensors with the same coordinates can be joined; see `union`")

    def _mismatch(self) -> str:
        """How the features do not fit the indices, if they do not."""
        if not torch.compiler.is_exporting() and len(self._features) != self._indices.rows:
            return f"there are {len(self._features)} rows of features, but {self._indices.rows} rows of coordinates"
        if self._features.device != self._indices.device:
            return f"the features are on {self._features.device}, but the coordinates on {self._indices.device}"
        return ""

    def _note_any_mismatch(self) -> None:
        """It is no error yet, since the next line may assign the other half. But if it stays, this line is to blame."""
        if not self._mismatch():
            self._mismatched_at = ""
        elif not self._mismatched_at:
            self._mismatched_at = _callers_line()

    def _check_rows(self) -> None:
        problem = self._mismatch()
        if problem and self._mismatched_at:
            raise SparseTensorError(f"{problem}, since {self._mismatched_at}. Assign `indices` that fit, too.")
        if problem:
            raise SparseTensorError(problem)


def _checked_features(features: Tensor) -> Tensor:
    if features.ndim != 2:
        raise SparseTensorError(f"features must have shape [rows, channels], not {list(features.shape)}")
    return features


def _callers_line() -> str:
    """The innermost line that is being run outside this package, its helper for OpenPCDet's code, and torch."""
    package = Path(__file__).parent
    libraries = (package, package.parent / "compat", Path(torch.__file__).parent)
    for frame in reversed(traceback.extract_stack()):
        if not any(Path(frame.filename).is_relative_to(library) for library in libraries):
            return f"line {frame.lineno} of {frame.filename}"
    return "an assignment"
