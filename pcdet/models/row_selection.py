"""Applies one choice of frames, points and voxels to every key of a batch."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcdet.console import log
from pcdet.errors import ConfigError
from pcdet.models.nested import is_named_tuple, map_entries
from pcdet.structures.fields import BUILT_IN_FIELDS, FieldDeclaration, Per, find_declaration, how_to_declare

# What the first axis of a batch's field runs over. Boxes and cameras are on the second.
_FIRST_AXIS: dict[Per, Per] = {"frame": "frame", "box": "frame", "camera": "frame", "point": "point", "voxel": "voxel"}


@dataclass(frozen=True)
class Rows:
    """Which of a batch's frames, points or voxels are kept."""

    count: int  # in the whole batch
    kept: Tensor | None = None  # ascending indices; None keeps all, without a copy
    frame_column: Tensor | None = None  # [count]: each row's frame in the whole batch

    @staticmethod
    def of_frames(frame_column: Tensor, new_numbers: Tensor) -> "Rows":
        """The rows whose frame is kept. `new_numbers: [B]` is each frame's new position, or -1."""
        is_kept = new_numbers.to(frame_column.device)[frame_column.long()] >= 0
        return Rows(len(frame_column), is_kept.nonzero()[:, 0], frame_column)

    @property
    def indices(self) -> Tensor:
        """The kept rows, also where those are all."""
        if self.kept is None:
            return torch.arange(self.count)
        return self.kept

    def thinned(self, share: float) -> "Rows":
        """A share of the kept rows, at least one. The draw is always the same, so that a retry sees the same data."""
        if share >= 1:
            return self
        kept = self.indices
        order = torch.randperm(len(kept), generator=torch.Generator().manual_seed(0))
        chosen = order[: max(1, int(share * len(kept)))].sort().values
        return replace(self, kept=kept[chosen.to(kept.device)])

    def take(self, values: Any) -> Any:
        """The kept rows of a tensor, an array, a list or a tuple."""
        if self.kept is None:
            return values
        if isinstance(values, Tensor):
            return values[self.kept.to(values.device)]
        if isinstance(values, np.ndarray):
            return values[self.kept.cpu().numpy()]
        return [values[row] for row in self.kept.tolist()]


@dataclass(frozen=True)
class RowSelection:
    """Cuts each value of a batch down to the kept rows, at any depth of dicts, lists and tuples.

    A declared key is cut as its declaration says. An undeclared one is matched by its length with the batch's frames,
    points and voxels. If several match, and they would keep different rows, it is refused. If none does, it is passed
    on whole.
    """

    rows: Mapping[Per, Rows]  # for the frames, and for the points and voxels if the batch has any
    frame_ids: Sequence[object]  # empty if the batch has none
    select_in_nested_batch: Callable[[Any], Any]  # makes the same choice in a whole batch that a key holds
    new_numbers: Tensor | None = None  # [B]: each frame's new position, or -1; None if the frames stay as they are

    def apply(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """A new dict with the kept rows of every key."""
        return {key: self._cut(value, key, None) for key, value in batch.items()}

    def _cut(self, value: Any, path: str, enclosing: FieldDeclaration | None) -> Any:
        """`path` is the dotted name of `value`, and `enclosing` the declaration of what it is nested in."""
        field = self._declaration(path, value) or enclosing
        if _has_no_rows(value) or (field and field.per == "batch"):
            return value
        if isinstance(value, Mapping) and self._is_looked_up_by_frame(value):
            return value
        if isinstance(value, Mapping) and self._is_nested_batch(value) and not field:
            return self.select_in_nested_batch(value)
        if isinstance(value, Mapping) or is_named_tuple(value):
            return map_entries(value, lambda key, entry: self._cut(entry, f"{path}.{key}", field))
        if field:
            return self._cut_declared(value, path, field)
        return self._cut_undeclared(value, path)

    def _declaration(self, path: str, value: Any) -> FieldDeclaration | None:
        """A model of a user's own may mean something else by a built-in name, such as a dense grid by `voxels`."""
        field = find_declaration(path)
        has_rows_of_its_own = field is not None and field.per == "frame" and field.frame_column
        if field and path in BUILT_IN_FIELDS and field.per != "batch" and not has_rows_of_its_own:
            rows = self.rows.get(_FIRST_AXIS[field.per])
            if rows is None or rows.count != _length(value):
                return None
        return field

    def _is_looked_up_by_frame(self, mapping: Mapping[Any, Any]) -> bool:
        """A dict from frame ids to values serves every micro-batch as it is."""
        keys = {str(key) for key in mapping}
        return len(self.frame_ids) > 0 and all(str(frame_id) in keys for frame_id in self.frame_ids)

    def _is_nested_batch(self, mapping: Mapping[Any, Any]) -> bool:
        """Another view of the same frames, such as a teacher's, has points or voxels of its own."""
        has_rows = "points" in mapping or "voxel_coords" in mapping
        return has_rows and mapping.get("batch_size") == self.rows["frame"].count

    def _cut_declared(self, value: Any, path: str, field: FieldDeclaration) -> Any:
        axis = _FIRST_AXIS[field.per]
        rows = self.rows.get(axis, Rows(count=0))
        is_numbered = field.frame_column and isinstance(value, Tensor | np.ndarray)
        if is_numbered and axis == "frame":  # it has rows of its own, any number for each frame
            if self.new_numbers is None:
                return value
            rows = Rows.of_frames(_first_column(value), self.new_numbers)

        if rows.count == _length(value):
            if is_numbered:
                return self._renumbered(rows.take(value))
            return rows.take(value)
        if _holds_containers(value):
            return map_entries(value, lambda _, entry: self._cut(entry, path, field))
        raise ConfigError(
            f"the batch's `{path}` is declared per {field.per}, so it needs an entry for each of the {rows.count} "
            f"{axis}s, but it {_describe(value)}",
            fix="lay it out as pcdet.structures.declare_field describes, or correct its declaration",
        )

    def _renumbered(self, values: Any) -> Any:
        """Write the frames' new positions to the first column of `values`, which is a copy."""
        if self.new_numbers is None:
            return values
        old_column = _first_column(values)
        new_column: Any = self.new_numbers.to(old_column.device)[old_column]
        if isinstance(values, np.ndarray):
            new_column = new_column.numpy()
        values[_index_of_first_column(values)] = new_column
        return values

    def _cut_undeclared(self, value: Any, path: str) -> Any:
        matching = self._matching(_length(value))
        if not matching:
            if _holds_containers(value):
                return map_entries(value, lambda _, entry: self._cut(entry, path, None))
            if self.new_numbers is not None:
                _warn_of_whole_value(path)
            return value

        rows, *others = matching.values()
        if any(not torch.equal(rows.indices.cpu(), other.indices.cpu()) for other in others):
            kinds = " and as ".join(f"{per}s" for per in matching)
            raise _cannot_cut(path, f"it has {rows.count} entries, which is as many as the batch has {kinds}")
        if _holds_containers(value):
            self._refuse_list_of_columns(value, path, matching)
        if isinstance(value, Tensor | np.ndarray):
            for candidate in matching.values():
                self._refuse_frame_column(value, path, candidate)
        return rows.take(value)

    def _matching(self, length: int | None) -> dict[Per, Rows]:
        return {per: rows for per, rows in self.rows.items() if rows.count == length}

    def _refuse_list_of_columns(self, entries: Sequence[Any], path: str, matching: Mapping[Per, Rows]) -> None:
        """Two per-point tensors in a list are not one entry for each of two frames."""
        lengths = {_length(entry) for entry in entries}
        if len(lengths) > 1 or len(entries) == 1:
            return
        for per in self._matching(lengths.pop()).keys() - {"frame", *matching}:
            raise _cannot_cut(path, f"it has an entry for each {next(iter(matching))}, each with a row for each {per}")

    def _refuse_frame_column(self, values: Tensor | np.ndarray, path: str, rows: Rows) -> None:
        """Numbers of frames have to be renumbered, and labels that happen to equal them must not be."""
        if rows.frame_column is None or values.ndim > 2 or not _has_real_numbers(values):
            return
        column = values[_index_of_first_column(values)]
        if isinstance(column, np.ndarray):
            column = torch.from_numpy(column.astype(np.float64))
        if not torch.equal(column.cpu().double(), rows.frame_column.cpu().double()):
            return
        kept_frames = rows.take(rows.frame_column)
        if not torch.equal(kept_frames, self._renumbered(kept_frames.clone())):
            fix = f"{how_to_declare(path)}, and with frame_column=True if it is to be renumbered"
            raise _cannot_cut(path, "its first column equals the frame of each row", fix)


def _cannot_cut(path: str, reason: str, fix: str | None = None) -> ConfigError:
    problem = f"the batch has to be split, and it is not clear how to cut its `{path}`: {reason}"
    return ConfigError(problem, fix=fix or how_to_declare(path))


@cache  # once for each key
def _warn_of_whole_value(path: str) -> None:
    log.warning(
        f"Every micro-batch gets the batch's `{path}` whole, since it does not have one entry for each frame, point or "
        f'voxel. If that is right, say so with pcdet.structures.declare_field("{path}", per="batch"). Values for each '
        "box are split if they are padded to [B, M, ...], as gt_boxes are."
    )


def _has_no_rows(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim == 0
    return value is None or isinstance(value, str | bytes | PurePath | numbers.Number | np.generic)


def _length(value: Any) -> int | None:
    """The length of the first axis, or None for what cannot be cut."""
    if isinstance(value, Tensor | np.ndarray | list | tuple) and not _has_no_rows(value):
        return len(value)
    return None


def _holds_containers(value: Any) -> bool:
    """Whether this is a list or a tuple of more than single numbers and strings."""
    return isinstance(value, list | tuple) and not all(_has_no_rows(entry) for entry in value)


def _has_real_numbers(values: Tensor | np.ndarray) -> bool:
    if 0 in values.shape:
        return False
    if isinstance(values, Tensor):
        return values.dtype != torch.bool and not values.is_complex()
    return values.dtype.kind in "iuf"


def _index_of_first_column(values: Tensor | np.ndarray) -> tuple[slice | int, ...]:
    """Values of one dimension are their own first column."""
    if values.ndim == 1:
        return (slice(None),)
    return slice(None), 0


def _first_column(values: Tensor | np.ndarray) -> Tensor:
    """The frame column of `values`, as int64 `[rows]`."""
    column = values[_index_of_first_column(values)]
    if isinstance(column, np.ndarray):
        return torch.from_numpy(column.astype(np.int64))
    return column.long()


def _describe(value: Any) -> str:
    if _length(value) is None:
        return f"is a {type(value).__name__}"
    return f"has {len(value)}"
