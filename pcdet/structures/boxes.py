"""One type for a frame's boxes and everything that is known about each of them."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from pcdet.structures.geometry import Array

if TYPE_CHECKING:
    from torch import Tensor

Rows = TypeVar("Rows", Array, "Tensor")
NewRows = TypeVar("NewRows", Array, "Tensor")

_BOX_COLUMNS = 7  # x, y, z, dx, dy, dz, heading


class FrameBoxes(NamedTuple):
    """A frame's labels or detections as a plain tuple, which the metrics accept beside `Boxes`.

    Attributes:
        boxes: `[N, 7 or more]`, in the LiDAR frame.
        names: `[N]` class names.
        scores: `[N]` confidences for detections, and None for labels.
    """

    boxes: Array
    names: Array
    scores: Array | None = None


class Boxes(Generic[Rows]):
    """N boxes, with any number of fields that have one row for each box.

    Boxes are selected, joined and replaced together with their fields, so a name, a score or a track id cannot end up
    on another box. The values are all numpy arrays or all tensors, and are not copied. A field is read as an attribute.

    ```python
    detections = Boxes(boxes, names=names, scores=scores)
    confident = detections[detections.scores > 0.5]
    tracked = confident.replace(track_ids=np.arange(len(confident)))
    ```

    Args:
        boxes: `[N, 7]` rows of x, y, z, dx, dy, dz and heading, in metres and radians, or `[N, 9]` with velocities
            along x and y in metres per second.
        **fields: Values of shape `[N, ...]`. By convention `names` are class names, `labels` are classes counted from
            1, and `scores` are confidences. A field that is None is left out.

    Attributes:
        boxes: The geometry, as it was given.

    Raises:
        ValueError: If a shape is wrong, or a field has the name of a method.
        TypeError: If the values are not all arrays or all tensors.
    """

    __slots__ = ("_fields", "boxes")
    __iter__ = None  # a loop over single boxes is slow, and unpacking would be taken for that of a tuple

    boxes: Rows
    _fields: dict[str, Rows]

    def __init__(self, boxes: Rows, **fields: Rows | None) -> None:
        given = {name: values for name, values in fields.items() if values is not None}
        _check_geometry(boxes)
        for name, values in given.items():
            _check_field(name, values, boxes)
        object.__setattr__(self, "boxes", boxes)
        object.__setattr__(self, "_fields", given)

    @staticmethod
    def of(container: "Boxes[Array] | NamedTuple") -> "Boxes[Array]":
        """Convert a named tuple with a field `boxes`, such as `FrameBoxes` or `Prediction`.

        Args:
            container: The tuple, or `Boxes`, which are returned as they are.

        Returns:
            Boxes that have the tuple's other entries as fields.
        """
        if isinstance(container, Boxes):
            return container
        entries = container._asdict()
        return Boxes(**{name: np.asarray(values) for name, values in entries.items() if values is not None})

    @staticmethod
    def concatenate(parts: "Sequence[Boxes[NewRows]]") -> "Boxes[NewRows]":
        """Join boxes that have the same fields.

        Args:
            parts: At least one `Boxes`.

        Returns:
            The boxes of all parts, in order.

        Raises:
            ValueError: If there is no part, or the parts differ in their fields.
        """
        if not parts:
            raise ValueError("there are no Boxes to concatenate; give at least one, even if it is empty")
        first = parts[0]
        for part in parts[1:]:
            if part.fields.keys() != first.fields.keys():
                raise ValueError(
                    f"Boxes with the fields {sorted(first.fields)} and {sorted(part.fields)} cannot be concatenated; "
                    "give both the same ones, with `replace`"
                )
        fields = {name: _concatenate([part.fields[name] for part in parts]) for name in first.fields}
        return Boxes(_concatenate([part.boxes for part in parts]), **fields)

    @property
    def fields(self) -> Mapping[str, Rows]:
        """The fields by name, read-only and without the geometry."""
        return MappingProxyType(self._fields)

    def replace(self, **changes: Rows | None) -> "Boxes[Rows]":
        """Change, add or remove fields.

        Args:
            **changes: New values by name, where `boxes` is the geometry. None removes a field.

        Returns:
            New boxes, which share the other values with these.
        """
        values: dict[str, Any] = {"boxes": self.boxes, **self._fields, **changes}
        return Boxes(**values)

    def map(self, function: Callable[[Rows], NewRows]) -> "Boxes[NewRows]":
        """Convert the geometry and every field alike, as in `boxes.map(torch.Tensor.cpu)`.

        Args:
            function: Takes one array or tensor, and returns one.

        Returns:
            New boxes with the function's results.
        """
        fields = {name: function(values) for name, values in self._fields.items()}
        return Boxes(function(self.boxes), **fields)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: "int | np.integer[Any] | slice | list[int] | Rows") -> "Boxes[Rows]":
        """Select boxes by a bool mask `[N]`, by indices or by a slice. One index gives `Boxes` of length 1."""
        index: Any = rows
        if isinstance(rows, int | np.integer):
            index = [int(rows)]
        return self.map(lambda values: values[index])

    def __getattr__(self, name: str) -> Rows:
        if name.startswith("_"):  # Python's own protocols, such as copying, look for optional methods
            raise AttributeError(name)
        if name not in self._fields:
            raise AttributeError(f"these Boxes have no field `{name}`; they have {sorted(self._fields)}")
        return self._fields[name]

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"Boxes cannot be changed; use `boxes.replace({name}=...)`")

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return _unpickle, (self.boxes, self._fields)

    def __repr__(self) -> str:
        return f"Boxes({len(self)} boxes, fields {list(self._fields)})"


def _unpickle(boxes: Rows, fields: dict[str, Rows]) -> Boxes[Rows]:
    return Boxes(boxes, **fields)


def _check_geometry(boxes: Rows) -> None:
    if not hasattr(boxes, "shape"):
        raise TypeError(f"boxes must be a numpy array or a tensor, not a {type(boxes).__name__}")
    if boxes.ndim != 2 or boxes.shape[1] < _BOX_COLUMNS:
        raise ValueError(f"boxes must have the shape [N, 7], or [N, 9] with velocities, not {list(boxes.shape)}")


def _check_field(name: str, values: Rows, boxes: Rows) -> None:
    if name.startswith("_") or hasattr(Boxes, name):
        raise ValueError(f"a field of Boxes cannot be called `{name}`; choose another name")
    if not hasattr(values, "shape") or isinstance(values, np.ndarray) != isinstance(boxes, np.ndarray):
        raise TypeError(
            f"`{name}` is a {type(values).__name__}, but the boxes are a {type(boxes).__name__}; convert one of them"
        )
    if values.shape[:1] != boxes.shape[:1]:
        raise ValueError(f"there are {len(boxes)} boxes, but `{name}` has the shape {list(values.shape)}")


def _concatenate(parts: list[Rows]) -> Rows:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    import torch  # here, so that reading a file of boxes does not load torch

    return torch.cat(parts)
