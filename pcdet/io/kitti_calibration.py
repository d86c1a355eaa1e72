"""KITTI's calibration files, and those of the converters that imitate them. Each line is `NAME: values`."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from pcdet.errors import DataError
from pcdet.io.rows import Row, read_rows
from pcdet.structures.geometry import Array

_SHAPES = {"P2": (3, 4), "R0_rect": (3, 3), "Tr_velo_to_cam": (3, 4)}
# Each spelling may end in a camera's number.
_SPELLINGS = {
    "P2": re.compile(r"p(?:_rect)?_?(\d{1,2})", re.IGNORECASE),
    "R0_rect": re.compile(r"r0?_rect_?(\d{1,2})?", re.IGNORECASE),
    "Tr_velo_to_cam": re.compile(r"tr_velo_(?:to_)?cam_?(\d{1,2})?", re.IGNORECASE),
}
_LEFT_COLOUR_CAMERA = 2

_Lines = dict[int | None, list[Row]]  # those of one matrix, by the camera's number


def read_matrices(path: Path) -> dict[str, Array]:
    """Read `P2`, `R0_rect` and `Tr_velo_to_cam`. Other lines are passed over, and a line may be repeated.

    Where each camera has a `Tr_velo_to_cam_<number>`, as in conversions of Waymo, all labels are in the frame of the
    first. Its matrices are given then, under the same three names.

    Raises:
        DataError: If one of the three is missing, has a wrong number of values, or is given in two different ways.
    """
    lines: dict[str, _Lines] = {name: defaultdict(list) for name in _SHAPES}
    for row in read_rows(path):
        for name, spelling in _SPELLINGS.items():
            if match := spelling.fullmatch(row.fields[0].partition(":")[0]):
                number = None if match[1] is None else int(match[1])
                lines[name][number].append(row)

    camera = _labelled_camera(lines)
    chosen = {name: lines[name].get(None) or lines[name].get(camera, []) for name in _SHAPES}
    missing = [name for name, rows in chosen.items() if not rows]
    if missing:
        raise DataError(f"the calibration lacks {', '.join(missing)}", path=path, fix="add a line `NAME: values`")
    return {name: _agreed_matrix(name, rows) for name, rows in chosen.items()}


def _labelled_camera(lines: dict[str, _Lines]) -> int:
    """The number of the camera whose frame the labels are in."""
    numbered_motions = [number for number in lines["Tr_velo_to_cam"] if number is not None]
    if numbered_motions and None not in lines["Tr_velo_to_cam"]:
        return min(numbered_motions)
    if list(lines["P2"]) == [0]:  # the only camera
        return 0
    return _LEFT_COLOUR_CAMERA


def _agreed_matrix(name: str, rows: list[Row]) -> Array:
    matrix = _matrix(name, rows[0])
    for row in rows[1:]:
        if not np.array_equal(_matrix(name, row), matrix):
            raise row.error(f"{name} is given twice, with different values", "remove one of the two")
    return matrix


def _matrix(name: str, row: Row) -> Array:
    """It may be padded to 4 x 4."""
    values = _values_after_name(row)
    rows, columns = _SHAPES[name]
    if len(values) == 16 and values[12:].tolist() == [0, 0, 0, 1]:
        return values.reshape(4, 4)[:rows, :columns]
    if len(values) != rows * columns:
        raise row.error(f"{name} has {len(values)} values", f"give its {rows} x {columns} matrix, row by row")
    return values.reshape(rows, columns)


def _values_after_name(row: Row) -> Array:
    """The colon may touch the name, the first value, both or neither."""
    joined_to_name = row.fields[0].partition(":")[2]
    fields = [field for field in (joined_to_name, *row.fields[1:]) if field.strip(":")]
    return np.array(row._replace(fields=fields).numbers())
