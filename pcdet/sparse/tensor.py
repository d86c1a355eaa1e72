"""The sparse tensor."""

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
    """What a layer with an `indice_key` did, so that an inverse layer can go back."""

    source: Coordinates
    target: Coordinates
    window: Window
    neighbours: Neighbours


class SparseConvTensor:
    """`features: [rows, C]` at `indices: [rows, 1 + axes]`: the batch index, then (z,) y, x.

    Rows may share a site. The site then stands for their mean, except that the centre tap of a submanifold
    layer reads each row itself. `grid`, `voxel_num` and `benchmark` are spconv's, and have no effect.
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
        """The sites of `x: [batch, *axes, C]` that have a non-zero channel. Channels come last."""
        indices = (x != 0).any(-1).nonzero()
        return cls(x[indices.unbind(1)], indices, x.shape[1:-1], len(x))

    @property
    def features(self) -> Tensor:
        return safe_for_batch_norm(self._features)

    @features.setter
    def features(self, features: Tensor) -> None:
        rows, device = self._coordinates.rows, self._coordinates.keys.device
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
        """int32 `[rows, 1 + axes]`. Read-only: for other coordinates, make a new tensor."""
        return self._coordinates.indices

    @property
    def spatial_shape(self) -> list[int]:
        return list(self._coordinates.spatial_shape)

    @property
    def batch_size(self) -> int:
        return self._coordinates.batch_size

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """A tensor with the same coordinates and other features, `[rows, any channels]`."""
        return self._derive(feature, self._coordinates)

    def coalesce(self, how: Literal["sum", "mean"] = "sum") -> "SparseConvTensor":
        """One row for each site, sorted: the sum or the mean of the rows that share it."""
        if how not in ("sum", "mean"):
            raise ValueError(f"how must be 'sum' or 'mean', not {how!r}")
        sites = self._sites()
        if sites.order is None:
            return self
        features = (sites.order.sums if how == "sum" else sites.order.to_sites)(self._features)
        return self._derive(features, Coordinates(sites.keys, sites.spatial_shape, sites.batch_size))

    def dense(self, channels_first: bool = True) -> Tensor:
        """`[batch, C, *axes]`, or `[batch, *axes, C]`, with zeros at inactive sites."""
        sites, channels, cells = self._sites(), self._features.shape[1], self.spatial_size
        values = sites.to_sites(self._features)
        if not channels_first:
            rows = values.new_zeros(self.batch_size * cells, channels).index_copy_(0, sites.keys, values)
            return rows.view(self.batch_size, *self.spatial_shape, channels)
        volume = values.new_zeros(self.batch_size, channels, cells)
        volume[sites.keys // cells, :, sites.keys % cells] = values
        return volume.view(self.batch_size, channels, *self.spatial_shape)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        """Row by row. Another sparse tensor must have the same coordinates in the same order."""
        if isinstance(other, Tensor):
            return self.replace_feature(self._features + other)
        if other._coordinates is not self._coordinates and not torch.equal(self.indices, other.indices):
            raise SparseTensorError("only sparse tensors with the same coordinates can be added; see `union`")
        return self.replace_feature(self._features + other._features)

    def __repr__(self) -> str:
        rows, channels = self._features.shape
        return f"SparseConvTensor({rows} x {channels}, batch_size={self.batch_size}, shape={self.spatial_shape})"

    def _sites(self) -> Coordinates:
        """The coordinates, for a layer to use. An edit of `indices` would not reach them, so it is refused."""
        shown = vars(self._coordinates).get("indices")
        if shown is not None and not shown.is_inference() and shown._version:
            raise SparseTensorError("indices were changed in place: change a clone, and make a new tensor from it")
        return self._coordinates

    def _derive(self, features: Tensor, coordinates: Coordinates) -> "SparseConvTensor":
        derived = copy.copy(self)
        derived._coordinates, derived.indice_dict = coordinates, dict(self.indice_dict)
        derived.features = features
        return derived
