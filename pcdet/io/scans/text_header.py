"""Finds, in the lines before a text scan's points, what its columns are."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pcdet.errors import DataError
from pcdet.io.cells import (
    UNITS_PER_METRE,
    Column,
    as_number,
    count_numbers,
    header_columns,
    separator_of,
    split_cells,
    without_comment,
)
from pcdet.io.scans.cloud import FIELDS_FIX, INTENSITY_NAMES, FieldNames

# How far the first point is looked for.
_PREAMBLE_CHARACTERS = 100_000
_PREAMBLE_LINES = 200

# What programs call x, y and z, as keys of columns. The first that a header has is taken.
_COORDINATE_KEYS = (
    ("x", "y", "z"),
    ("points0", "points1", "points2"),  # ParaView
    ("pointsmxyz0", "pointsmxyz1", "pointsmxyz2"),  # VeloView
    ("x1", "y1", "z1"),  # Ouster's first return
    *((f"{word}x", f"{word}y", f"{word}z") for word in ("point", "points", "pos", "position", "coord")),
    *((f"x{word}", f"y{word}", f"z{word}") for word in ("pos", "coord", "coordinate")),
    *(("easting", "northing", up) for up in ("z", "elevation", "height", "altitude")),
)
# A line with one of these is a title, however many words it has.
_PROSE = re.compile(
    r"[:=]\s|[.!]$|\b(by|from|of|the|for|with|my|scan|cloud|points|lidar|data|file|export(ed)?|created|generated)\b",
    re.IGNORECASE,
)
_THREE_CELLS = re.compile(r"[^\s,;][,;\t][^\s,;][^,;\t]*[,;\t][^\s,;]")


class Preamble(NamedTuple):
    """What comes before the points.

    Attributes:
        header: The columns, from the line that names the coordinates, with their units. Empty if there is none.
        is_plain: Whether that line is no comment, and no row of units follows it.
        other_lines: The other lines of text, less any that read like a title.
        claimed_points: The count that a line of its own gives, or 0.
        first_line: The number of the first point's line, or 0 if there is no point.
        first_point: That line.
    """

    header: list[Column]
    is_plain: bool
    other_lines: list[str]
    claimed_points: int
    first_line: int = 0
    first_point: str = ""


def read_preamble(text: str, path: Path, names: FieldNames) -> Preamble:
    """Go through titles, comments, a header, a row of units and a count, up to the first point."""
    found = Preamble(header=[], is_plain=True, other_lines=[], claimed_points=0)
    lines = text[:_PREAMBLE_CHARACTERS].split("\n")[:_PREAMBLE_LINES]
    for number, line in enumerate(lines, start=1):
        content = without_comment(line)
        cells = [cell for cell in split_cells(content, separator_of(content)) if cell]
        columns = header_columns(line)
        if len(cells) == 1 and cells[0].isdecimal() and content.strip(' "').startswith(cells[0]):
            found = found._replace(claimed_points=int(cells[0][:20]))
        elif _is_point(cells, after_header=bool(found.header)):
            return found._replace(first_line=number, first_point=content)
        elif _names_coordinates(columns, names) and (cells or not found.header or not found.is_plain):
            found = found._replace(header=columns, is_plain=bool(cells))
        elif _is_row_of_units(columns, found.header, names):
            units = [_unit_in(cell) for cell in columns]
            header = [column._replace(unit=unit) for column, unit in zip(found.header, units, strict=True)]
            found = found._replace(header=header, is_plain=False)
        elif any(column.title for column in columns) and not _is_prose(line):
            found.other_lines.append(line)
    return found


def coordinate_columns(header: Sequence[Column], names: FieldNames) -> list[int] | None:
    """The positions of x, y and z, if the header has them under their usual names or under those given."""
    given = [position_of(names[axis], header) for axis in "xyz" if axis in names]
    if len(given) == 3:
        if None in given:
            return None
        return [position for position in given if position is not None]
    keys = [column.key for column in header]
    for wanted in _COORDINATE_KEYS:
        if set(wanted) <= set(keys):
            return [keys.index(key) for key in wanted]
    return None


def position_of(name: str | int, header: Sequence[Column]) -> int | None:
    """The column of that name, with or without its unit, or of that number counted from 1."""
    if isinstance(name, int):
        if 1 <= name <= len(header):
            return name - 1
        return None
    wanted = Column.titled(name).name
    return next((position for position, column in enumerate(header) if column.name == wanted), None)


def intensity_column(header: Sequence[Column]) -> int | None:
    """The position of the column that `Cloud` would take for the intensity."""
    present = [position_of(name, header) for name in INTENSITY_NAMES]
    return next((position for position in present if position is not None), None)


def no_coordinates(columns: Sequence[Column], path: Path) -> DataError:
    """Make the error for a header in which x, y and z are not found."""
    titles = ", ".join(column.title or "(no name)" for column in columns)
    return DataError(
        f"the header does not say which columns are x, y and z; it has {titles:.300}", path=path, fix=FIELDS_FIX
    )


def is_cut_into_cells(line: str) -> bool:
    """Whether it has commas, semicolons or tabs as a table has them, and not as a sentence does."""
    return _THREE_CELLS.search(line) is not None


def _names_coordinates(columns: Sequence[Column], names: FieldNames) -> bool:
    """Columns that are given by their numbers fit any line, so only names can tell a header."""
    given = [name for axis in "xyz" if isinstance(name := names.get(axis), str)]
    if given:
        return all(position_of(name, columns) is not None for name in given)
    return coordinate_columns(columns, {}) is not None


def _is_prose(line: str) -> bool:
    return bool(_PROSE.search(line.strip())) and not is_cut_into_cells(line)


def _is_point(cells: list[str], after_header: bool) -> bool:
    """A damaged first point is no title. So a line counts that begins with a number, or that ends in two."""
    numbers = count_numbers(cells)
    if not numbers:
        return False
    ends_in_numbers = len(cells) >= 3 and count_numbers(cells[-2:]) == 2
    return after_header or numbers >= 3 or ends_in_numbers or as_number(cells[0]) is not None


def _is_row_of_units(cells: Sequence[Column], header: Sequence[Column], names: FieldNames) -> bool:
    coordinates = coordinate_columns(header, names)
    if coordinates is None or len(cells) != len(header):
        return False
    return all(_unit_in(cells[position]) in UNITS_PER_METRE for position in coordinates)


def _unit_in(cell: Column) -> str:
    """From `mm` or `[mm]`."""
    return cell.name or cell.unit
