"""The `indices` that a model may read, edit in place or replace, as it may in spconv."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pcdet.sparse.coordinates import Coordinates


class EditableIndices:
    """Shared by the tensors that `replace_feature` and submanifold layers derive from each other.

    Layers work on `Coordinates`, which never change. A model sees a copy of their indices. Once that has been edited,
    the next layer gets new coordinates, and so new neighbour tables.

    Args:
        coordinates: Those that the indices start from.
    """

    def __init__(self, coordinates: Coordinates) -> None:
        self._coordinates = coordinates
        self._visible: Tensor | None = None  # made when it is first asked for
        self._checked_version: int | None = None  # of that tensor, when it last agreed with the coordinates

    def replaced_by(self, indices: Tensor) -> "EditableIndices":
        """A copy of other indices, which are checked when a layer needs them."""
        replaced = EditableIndices(self._coordinates)
        replaced._visible = _counting_writes(indices)
        return replaced

    @property
    def tensor(self) -> Tensor:
        """`[rows, 1 + axes]`."""
        if self._visible is None:
            self._visible = _counting_writes(self._coordinates.indices)
            self._checked_version = self._visible._version
        return self._visible

    @property
    def rows(self) -> int:
        """How many there are."""
        if self._visible is None:
            return self._coordinates.rows
        return self._visible.shape[0]

    @property
    def device(self) -> torch.device:
        """Where they are."""
        if self._visible is None:
            return self._coordinates.keys.device
        return self._visible.device

    def coordinates(self, spatial_shape: Sequence[int], batch_size: int) -> Coordinates:
        """Those of the indices as they are now, in this grid. After any change that takes a host read.

        Raises:
            SparseTensorError: If a changed row or a changed grid no longer fits the other.
        """
        has_same_grid = (*spatial_shape, batch_size) == (*self._coordinates.spatial_shape, self._coordinates.batch_size)
        if self._is_edited or not has_same_grid:
            self._coordinates = Coordinates.from_indices(self.tensor, spatial_shape, batch_size)
            self._checked_version = self.tensor._version
        return self._coordinates

    @property
    def _is_edited(self) -> bool:
        if self._visible is None:
            return False
        if self._visible._version != self._checked_version:
            return True
        # A write through numpy or `.data` is not counted. Only a CPU can look for one without a host read.
        return (
            self._visible.is_cpu
            and not torch.compiler.is_exporting()
            and not torch.equal(self._visible, self._coordinates.indices)
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copied tensor counts its writes anew, so the count itself must not travel."""
        return {"coordinates": self._coordinates, "visible": self._visible, "is_edited": self._is_edited}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._coordinates = state["coordinates"]
        self._visible = None
        self._checked_version = None
        if state["is_edited"]:
            self._visible = _counting_writes(state["visible"])


def _counting_writes(indices: Tensor) -> Tensor:
    """A copy. One that is made under `inference_mode` would have no version."""
    with torch.inference_mode(False):
        return indices.clone()
