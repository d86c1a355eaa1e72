"""A scene's extra fields, and the checks that keep them aligned with its points, boxes and voxels."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pcdet.structures.fields import BUILT_IN_FIELDS, Per, declaration_of

_HOW_TO_CHANGE_ROWS = {
    "point": "use `keep_points`, `take_points` or `add_points`, or `replace_values` if the rows are the same",
    "box": "use `keep_boxes` or `add_boxes`, or `replace_values` if the rows are the same",
    "voxel": "add it after the voxel step",
}
_PLURALS = {"point": "points", "box": "boxes", "voxel": "voxels", "camera": "cameras"}


@dataclass(frozen=True, eq=False, repr=False)
class SceneFields(Mapping[str, Any]):
    """A read-only mapping that remembers which array of points, boxes or voxels each field describes.

    Lengths alone would let a shuffle of the points pass without their labels. So a field is accepted only beside the
    very array that it came with, unless it is given anew.
    """

    _values: dict[str, Any]
    _described: dict[str, Sized] = field(default_factory=dict)
    removed: frozenset[str] = frozenset()  # on purpose, as opposed to forgotten by a step that built a new scene

    @staticmethod
    def aligned(fields: Mapping[str, Any], rows: Mapping[Per, Sized | None]) -> "SceneFields":
        """Check `fields` against a scene's points, boxes and voxels, which are in `rows`, and tie them to those."""
        if not isinstance(fields, SceneFields):
            fields = SceneFields({}).updated(fields)
        described = {}
        for name, values in fields.items():
            per = _kind_of_scene_field(name)
            if per in _PLURALS and not (isinstance(values, np.ndarray) and values.ndim):
                raise TypeError(f"the field `{name}` must be a numpy array with a row for each {per}")
            if per in rows:
                described[name] = _checked_rows(name, values, per, rows[per], fields._described.get(name))
        _check_cameras(fields.per("camera"))
        return SceneFields(fields._values, described, fields.removed)

    def updated(self, changes: Mapping[str, Any]) -> "SceneFields":
        """With fields given anew, or removed where the new value is None."""
        values = {name: value for name, value in {**self._values, **changes}.items() if value is not None}
        described = {name: rows for name, rows in self._described.items() if name not in changes}
        for name in changes:
            _kind_of_scene_field(name)  # a misspelt name must not pass for a removal
        return SceneFields(values, described, self.removed | (changes.keys() - values.keys()))

    def per(self, per: Per) -> dict[str, Any]:
        """The fields of one kind."""
        return {name: values for name, values in self._values.items() if declaration_of(name).per == per}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def _kind_of_scene_field(name: str) -> Per:
    per = declaration_of(name).per
    if name in BUILT_IN_FIELDS:
        raise ValueError(f"`{name}` is a built-in key of a batch, so an extra field of a scene needs another name")
    if per == "batch":
        raise ValueError(f'`{name}` is declared per batch, but a scene is one frame; declare it with per="frame"')
    return per


def _checked_rows(name: str, values: Sized, per: Per, rows: Sized | None, described_so_far: Sized | None) -> Sized:
    """`rows`, if the field can describe them."""
    plural = _PLURALS[per]
    if rows is None:
        raise ValueError(f"the field `{name}` is per {per}, but the scene has no {plural}; {_HOW_TO_CHANGE_ROWS[per]}")
    if described_so_far is not None and described_so_far is not rows:
        raise ValueError(
            f"a scene's {plural} were replaced without the field `{name}`, which has a row for each; "
            f"give `replace` the field too, or {_HOW_TO_CHANGE_ROWS[per]}"
        )
    if len(values) != len(rows):
        raise ValueError(f"a scene has {len(rows)} {plural}, but its field `{name}` has {len(values)} rows")
    return rows


def _check_cameras(fields: Mapping[str, Sized]) -> None:
    counts = {name: len(values) for name, values in fields.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"a scene's per-camera fields differ in their number of cameras: {counts}")
