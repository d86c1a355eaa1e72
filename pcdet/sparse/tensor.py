"""The sparse tensor: features, and the coordinates that they lie on."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pcdet.ops.tables import Neighbours
from pcdet.ops.window import Window
from pcdet.sparse.coordinates import Coordinates, SparseTensorError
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
    """A batch of 2D or 3D grids that holds features only at its active sites.

    The rows may come in any order, and may share a site. The site then stands for their mean, except that the centre
    tap of a submanifold layer reads each row itself. Making a tensor checks and sorts its coordinates, which waits for
    the GPU once. `replace_feature` does not, so use that wherever the coordinates stay.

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

    Raises:
        SparseTensorError: If the shapes or the devices do not fit together, or a row is outside the grid.
    """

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
        self._coordinates = Coordinates.from_indices(indices, spatial_shape, batch_size)
        self.features = features
        self.indice_dict = dict(indice_dict or {})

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
        """`[rows, C]`. It may be set to other features with as many rows, on the same device."""
        return safe_for_batch_norm(self._features)

    @features.setter
    def features(self, features: Tensor) -> None:
        rows = self._coordinates.rows
        device = self._coordinates.keys.device
        if features.ndim != 2:
            raise SparseTensorError(f"features must have shape [rows, channels], not {list(features.shape)}")
        if len(features) != rows:
            raise SparseTensorError(
                f"there are {len(features)} rows of features, but {rows} rows of coordinates. "
                "To change the rows, make a new SparseConvTensor from both."
            )
        if features.device != device:
            raise SparseTensorError(f"the features are on {features.device}, but the coordinates on {device}")
        self._features = features

    @property
    def indices(self) -> Tensor:
        """int32 `[rows, 1 + axes]`: the batch index, then (z,) y, x. Read-only: for others, make a new tensor."""
        return self._coordinates.indices

    @property
    def spatial_shape(self) -> list[int]:
        """The grid in cells, by (z,) y, x."""
        return list(self._coordinates.spatial_shape)

    @property
    def batch_size(self) -> int:
        """The number of frames, including those without an active site."""
        return self._coordinates.batch_size

    @property
    def spatial_size(self) -> int:
        """The number of cells in one frame's grid, active or not."""
        return math.prod(self.spatial_shape)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """Put other features on the same coordinates. This tensor stays as it is.

        Args:
            feature: `[rows, any channels]`, in the order of this tensor's rows.

        Returns:
            A new tensor, which shares this one's coordinates and neighbour tables.

        Raises:
            SparseTensorError: If the shape or the device does not fit the coordinates.
        """
        return self._derive(feature, self._coordinates)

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

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        """Add row by row. For tensors whose active sites differ, see `union`.

        Args:
            other: A sparse tensor with the same coordinates in the same order, or a plain one that broadcasts against
                `[rows, C]`.

        Returns:
            The sum, on this tensor's coordinates.
        """
        if isinstance(other, Tensor):
            return self.replace_feature(self._features + other)
        shares_coordinates = other._coordinates is self._coordinates  # the usual case, which needs no host read
        if not shares_coordinates and not torch.equal(self.indices, other.indices):
            raise SparseTensorError("only sparse tensors with the same coordinates can be added; see `union`")
        return self.replace_feature(self._features + other._features)

    def __repr__(self) -> str:
        rows, channels = self._features.shape
        return f"SparseConvTensor({rows} x {channels}, batch_size={self.batch_size}, shape={self.spatial_shape})"

    def _sites(self) -> Coordinates:
        """The coordinates, for a layer to use. An edit of `indices` would not reach them, so it is refused."""
        if self._coordinates.indices_were_edited:
            raise SparseTensorError("indices were changed in place: change a clone, and make a new tensor from it")
        return self._coordinates

    def _derive(self, features: Tensor, coordinates: Coordinates) -> "SparseConvTensor":
        """A tensor that continues this one, on coordinates that are checked already."""
        derived = copy.copy(self)
        derived._coordinates = coordinates
        derived.indice_dict = dict(self.indice_dict)  # a copy, so that two branches of a model may use one key
        derived.features = features
        return derived
