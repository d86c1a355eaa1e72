"""Declares what the rows of each field of a frame or a batch stand for.

Augmentation, collation and the splitting of a batch all have to keep a field's rows with the points, voxels or boxes
that they describe. A shape cannot tell them which: a batch may have as many points as voxels. So a field says it
once, here, and the built-in keys at the end of this file do the same.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from pcdet.errors import ConfigError
from pcdet.structures.geometry import Array

Per = Literal["frame", "point", "voxel", "box", "camera", "batch"]
Fill = bool | int | float | str


@dataclass(frozen=True)
class FieldDeclaration:
    """What `declare_field` was told about one field."""

    name: str
    per: Per
    fill: Fill | None = field(default=None, compare=False)  # compared as text, since NaN is not equal to itself
    frame_column: bool = False
    from_lidar: bool = False

    def agrees_with(self, other: "FieldDeclaration") -> bool:
        """Whether both say the same."""
        return self == other and str(self.fill) == str(other.fill)

    def filled(self, shape: tuple[int, ...], dtype: DTypeLike, purpose: str) -> Array:
        """An array of the fill value. `purpose` says, in an error, why it is needed."""
        if self.fill is None:
            raise ConfigError(
                f"{purpose}, and the field `{self.name}` has no value for them",
                fix=f'declare one: declare_field("{self.name}", per="{self.per}", fill=...)',
            )
        dtype = np.dtype(dtype)
        if not _can_hold(dtype, self.fill):
            raise ConfigError(
                f"the field `{self.name}` is {dtype}, which cannot hold its fill value {self.fill!r}",
                fix="give the field a wider type, or declare another fill value",
            )
        if dtype.kind == "U":
            dtype = np.promote_types(dtype, np.array(self.fill).dtype)  # or numpy would cut the text short
        return np.full(shape, self.fill, dtype)


_DECLARATIONS: dict[str, FieldDeclaration] = {}


def declare_field(
    name: str, per: Per, *, fill: Fill | None = None, frame_column: bool = False, from_lidar: bool = False
) -> None:
    """Say what the rows of a field of a `Scene`, or of a key of a batch, stand for.

    Every augmentation and processor then keeps the field aligned, `collate` puts it in the batch under its name, and
    the guarded step splits it. Call this at the top of a plugin, or anywhere before loading starts.

    | `per` | In a scene | In a batch of B frames |
    |---|---|---|
    | `"point"` | `[N, ...]` | `[P, ...]`, the rows of `points` |
    | `"voxel"` | `[V, ...]` | `[V, ...]`, the rows of `voxel_coords` |
    | `"box"` | `[M, ...]` | `[B, M, ...]`, padded like `gt_boxes` |
    | `"camera"` | `[cameras, ...]` | `[B, cameras, ...]` |
    | `"frame"` | a number or an array | `[B, ...]` |
    | `"frame"` | anything else, such as a dict | a list of B |
    | `"batch"` | not allowed | anything; every micro-batch gets it whole |

    Args:
        name: The field's name. It covers all that is nested in a batch's key; `"meta.poses"` names one entry of a dict.
        per: What one row stands for.
        fill: The value for the points and boxes that ground-truth sampling adds, and for padding. Without one, adding
            rows is an error, boxes are padded with zeros, and all frames of a batch need equally many cameras.
        frame_column: In a batch, the first column is the row's frame, as in `points`. Collation adds it, and splitting
            renumbers it. A per-frame field can then have any number of rows `[R, C]` in each frame, like a radar scan.
        from_lidar: The field holds matrices `[..., 4]` that are applied to homogeneous LiDAR coordinates, such as a
            pose `world_from_lidar` or a projection. Flipping, rotating, scaling or shifting the scene updates them, so
            that each point is still mapped to the same place. No other field's values are changed by an augmentation.

    Raises:
        ConfigError: If the arguments do not fit together, or the name has been declared differently.
    """
    if per not in get_args(Per):
        raise ConfigError(f"the field `{name}` cannot be per {per!r}", fix=f"use one of {', '.join(get_args(Per))}")
    if frame_column and per not in ("point", "voxel", "frame"):
        raise ConfigError(f"the field `{name}` is per {per}, so it has no frame column", fix="remove frame_column")
    add_declarations([FieldDeclaration(name, per, fill, frame_column, from_lidar)])


def add_declarations(declarations: Iterable[FieldDeclaration]) -> None:
    """Register declarations, such as those of the process that started this one. Repeating one does no harm."""
    for declaration in declarations:
        existing = _DECLARATIONS.setdefault(declaration.name, declaration)
        if not existing.agrees_with(declaration):
            raise ConfigError(
                f"the field `{declaration.name}` is declared already, as {existing}", fix="give yours another name"
            )


def all_declarations() -> list[FieldDeclaration]:
    """Every declaration in this process."""
    return list(_DECLARATIONS.values())


def find_declaration(name: str) -> FieldDeclaration | None:
    """The field's declaration, or None if it has none."""
    return _DECLARATIONS.get(name)


def declaration_of(name: str) -> FieldDeclaration:
    """The declaration of a field that must have one."""
    if name not in _DECLARATIONS:
        raise ConfigError(f"the field `{name}` is not declared", fix=how_to_declare(name))
    return _DECLARATIONS[name]


def how_to_declare(name: str) -> str:
    """The fix that messages give for an undeclared field."""
    kinds = ", ".join(f'"{per}"' for per in get_args(Per))
    return f'before loading starts, call pcdet.structures.declare_field("{name}", per=...) with one of {kinds}'


def _can_hold(dtype: np.dtype, value: Fill) -> bool:
    """Whether numpy would store the value as it is. It would make 0 of 0.5, and any integer of NaN."""
    if dtype.kind == "O":
        return True
    if dtype.kind in "US" or isinstance(value, str):
        return dtype.kind == "U" and isinstance(value, str)
    if dtype.kind == "b":
        return value in (0, 1)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return float(value).is_integer() and limits.min <= value <= limits.max
    return True


# The built-in keys of a batch. `pcdet.models.Batch` has their shapes.
declare_field("batch_size", per="batch")
declare_field("loss_normalisers", per="batch")
declare_field("frame_id", per="frame")
declare_field("image_from_lidar", per="frame", from_lidar=True)
declare_field("camera_images", per="camera", fill=0)
declare_field("camera_projections", per="camera", fill=0)
declare_field("camera_calibrations", per="camera", fill=0)
declare_field("lifted_points", per="frame", frame_column=True)
declare_field("lifted_pixels", per="frame", frame_column=True)
declare_field("gt_boxes", per="box")
declare_field("points", per="point", frame_column=True)
declare_field("voxels", per="voxel")
declare_field("voxel_coords", per="voxel", frame_column=True)
declare_field("voxel_num_points", per="voxel")
declare_field("voxel_features", per="voxel")

BUILT_IN_FIELDS = frozenset(_DECLARATIONS)
