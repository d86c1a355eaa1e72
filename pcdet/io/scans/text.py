"""Scans as text, with one point on each line: CSV, `.xyz`, `.pts` and the like.

Columns are taken by position only in a file that does not name them.
"""

import dataclasses
import io
import math
import re
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from pcdet.config.text import read_text
from pcdet.errors import DataError
from pcdet.io.cells import (
    BLANKS,
    UNITS_PER_METRE,
    Column,
    as_number,
    header_columns,
    is_missing,
    separator_of,
    split_cells,
    tidy_text,
    without_comment,
)
from pcdet.io.points import check_point_count
from pcdet.io.rows import with_plain_separators
from pcdet.io.scans.cloud import FIELDS_FIX, MAX_COLUMNS, Cloud, FieldNames, as_cloud
from pcdet.io.scans.reading import MAX_TEXT_BYTES, check_claim
from pcdet.io.scans.text_header import (
    Preamble,
    coordinate_columns,
    intensity_column,
    is_cut_into_cells,
    no_coordinates,
    position_of,
    read_preamble,
)
from pcdet.structures.geometry import Array

_FEWEST_NUMBERED_ROWS = 5  # for a column that counts up to be taken for their numbers
_AUTOMATIC_NAME = re.compile(r"[vx]?\d+|(var|col|column|field)\d+")  # what R, pandas and others call unnamed columns
_UNNAMED = Column("", "", "")


def read_text_columns(path: Path, names: FieldNames) -> Cloud:
    """Read rows of numbers. Before them there may be titles, a header, a row of units, and a line with their count."""
    text = tidy_text(read_text(path, DataError, MAX_TEXT_BYTES))
    line_ends = text.count("\n")
    check_point_count(path, line_ends)

    preamble = read_preamble(text, path, names)
    if not preamble.first_line:
        check_claim(path, preamble.claimed_points, 0, "points")
        if line_ends >= 3 and text.strip() and not preamble.header:  # more than the header of an empty scan
            raise DataError("the file has no rows of numbers", path=path, fix="check that it is a scan")
        return Cloud.from_columns(np.zeros((0, 3)), path)

    body = _Body(text.split("\n", preamble.first_line - 1)[-1], preamble, path)
    if preamble.header:
        cloud = _read_named(body, preamble, names)
    else:
        cloud = _read_unnamed(body, preamble, names)
    check_claim(path, preamble.claimed_points, len(cloud), "points")
    return cloud


class _Body:
    """The lines of the points.

    Attributes:
        first_cells: Those of the first line.
        width: How many columns there are. A separator at the end of each line adds none.
    """

    def __init__(self, text: str, preamble: Preamble, path: Path) -> None:
        self.path = path
        self._text = text
        self._first_line = preamble.first_line
        self._separator = separator_of(preamble.first_point)
        self.first_cells = _cells(preamble.first_point, self._separator)
        if self.first_cells != split_cells(preamble.first_point, self._separator):
            self._text = with_plain_separators(text)
            self._separator = BLANKS
        self.width = len(_without_empty_end(self.first_cells, least=len(_without_empty_titles(preamble.header))))
        if not 3 <= self.width <= MAX_COLUMNS:
            problem = f"the line has {self.width} values"
            raise DataError(problem, path=path, line=self._first_line, fix="write x y z, then any other values")

    def table(self, numeric: Collection[int]) -> dict[int, Array]:
        """float64 `[N]` for each column that holds numbers. The `numeric` ones must, and the others may hold text."""
        text_columns = [
            position
            for position, cell in enumerate(self.first_cells[: self.width])
            if position not in numeric and as_number(cell) is None and not is_missing(cell)
        ]
        try:
            return self._parse_at_once(text_columns)
        except ValueError:
            return self._parse_line_by_line(numeric)

    def _parse_at_once(self, text_columns: list[int]) -> dict[int, Array]:
        """For a regular table, at numpy's speed."""
        text = self._text
        if self._separator != ",":
            text = text.replace(",", ".")
        converters: dict[int | str, Callable[[str], float]] = dict.fromkeys(text_columns, len)  # any number will do
        for position, cell in enumerate(self.first_cells):
            if cell.startswith("0x"):
                converters[position] = _hexadecimal
        delimiter = self._separator.strip(BLANKS) or None
        table = np.loadtxt(
            io.StringIO(text), comments=None, delimiter=delimiter, quotechar='"', converters=converters, ndmin=2
        )
        if table.shape[1] != self.width:
            raise ValueError("the separators are mixed")
        return {position: values for position, values in enumerate(table.T) if position not in text_columns}

    def _parse_line_by_line(self, numeric: Collection[int]) -> dict[int, Array]:
        """Slower, but it skips comments, takes an empty cell for NaN, and names a line that is wrong."""
        columns: dict[int, list[float]] = {position: [] for position in range(self.width)}
        has_numbers = set(numeric)
        for number, line in enumerate(io.StringIO(self._text), self._first_line):
            cells = self._cells_of_line(line, number)
            if not cells:
                continue
            for position in list(columns):
                value = as_number(cells[position])
                if value is not None:
                    has_numbers.add(position)
                    columns[position].append(value)
                elif is_missing(cells[position]):
                    columns[position].append(math.nan)
                elif position in has_numbers:
                    problem = f"value {position + 1} is {cells[position]!r:.40}, which is not a number"
                    raise DataError(problem, path=self.path, line=number, fix="correct the value, or remove the line")
                else:
                    del columns[position]
        return {position: np.array(values, float) for position, values in columns.items()}

    def _cells_of_line(self, line: str, number: int) -> list[str]:
        """As many as the table has columns, or none for a line without values."""
        line = without_comment(line)
        cells = _without_empty_end(split_cells(line, self._separator), least=self.width)
        if len(cells) != self.width:
            cells = _without_empty_end(_cells(line, separator_of(line)), least=self.width)
        if not any(cells):
            return []
        if len(cells) != self.width:
            problem = f"the line has {len(cells)} values, not {self.width}"
            raise DataError(problem, path=self.path, line=number, fix="correct it, or remove it")
        return cells


def _read_named(body: _Body, preamble: Preamble, names: FieldNames) -> Cloud:
    header = _header_for(body, preamble.header)
    coordinates = coordinate_columns(header, names)
    if coordinates is None:
        raise no_coordinates(header, body.path)
    chosen = dict(zip("xyz", coordinates, strict=True))
    for field, name in names.items():
        position = position_of(name, header)
        if position is None:
            raise DataError(f"the scan has no column {name!r:.60}", path=body.path, fix=FIELDS_FIX)
        chosen[field.lower()] = position
    intensity = chosen.get("intensity", intensity_column(header))
    numeric = set(chosen.values())
    if intensity is not None:
        numeric.add(intensity)
    for position in coordinates:
        if [column.name for column in header].count(header[position].name) > 1 and not names:
            raise DataError(f"several columns are named {header[position].title:.60}", path=body.path, fix=FIELDS_FIX)

    table = body.table(numeric)
    others = {header[position].name: values for position, values in table.items() if position not in chosen.values()}
    others.pop("", None)
    fields = others | {field: table[position] for field, position in chosen.items()}
    for axis in "xyz":
        fields[axis] = fields[axis] / _units_per_metre(header[chosen[axis]], body.path)

    cloud = Cloud.from_fields(fields, body.path)
    if names or _is_obvious(header, coordinates, intensity, preamble):
        return cloud
    return dataclasses.replace(cloud, inferred_names={axis: header[chosen[axis]].title for axis in "xyz"})


def _header_for(body: _Body, header: list[Column]) -> list[Column]:
    """One column for each of the body's, where the line of names has more or fewer."""
    header = header[: max(body.width, len(_without_empty_titles(header)))]
    lacking = body.width - len(header)
    if lacking == 0:
        return header
    if lacking == 1 and body.first_cells[0] in ("0", "1") and _counts_rows(body.table(numeric=[0])[0], fewest=1):
        return [_UNNAMED, *header]  # R leaves its row names without a title

    # Blanks within names, or a header that ends early. What comes first is still certain.
    if [column.name for column in header[:3]] == ["x", "y", "z"]:
        if lacking > 0 and len(header) == 3:
            return [*header, Column.titled("intensity"), *[_UNNAMED] * (lacking - 1)]
        certain = 3
        while certain < len(header) and header[certain].name in ("r", "g", "b", "rf", "gf", "bf"):
            certain += 1
        if intensity_column(header) == certain:
            certain += 1
        if (intensity_column(header) or 0) < certain <= body.width:
            return [*header[:certain], *[_UNNAMED] * (body.width - certain)]
    problem = f"the header names {len(header)} columns, but the points have {body.width} values"
    raise DataError(problem, path=body.path, fix="give each column one name, without blanks")


def _read_unnamed(body: _Body, preamble: Preamble, names: FieldNames) -> Cloud:
    """By position, unless something says that the first three columns are not the coordinates."""
    numbered = [name - 1 for name in names.values() if isinstance(name, int)]
    if all(isinstance(names.get(axis), int) for axis in "xyz"):
        return as_cloud(_unnamed_table(body, numbered), body.path, names)

    has_index = _has_automatic_names_and_an_index(body, preamble)
    first = int(has_index)
    table = _unnamed_table(body, range(first, first + 4))[:, first:]
    if not has_index and body.width > 3 and _counts_rows(table[:, 0], _FEWEST_NUMBERED_ROWS):
        problem = "the first column counts the rows, and no header says which columns are x, y and z"
        raise DataError(problem, path=body.path, fix=FIELDS_FIX)
    return as_cloud(table, body.path, names)


def _has_automatic_names_and_an_index(body: _Body, preamble: Preamble) -> bool:
    """As pandas and R write a table whose columns have no names.

    Raises:
        DataError: If a line gives the columns other names, among which the coordinates are not found.
    """
    has_index = body.first_cells[0] == "" and _are_column_numbers(body.first_cells[1:])
    for line in preamble.other_lines:
        columns = header_columns(line)
        named = [column for column in columns if column.title]
        is_automatic = all(_AUTOMATIC_NAME.fullmatch(column.key) for column in named)
        if is_automatic:
            has_index = len(named) == body.width - 1
        elif len(_without_empty_titles(columns)) == body.width or is_cut_into_cells(line):
            raise no_coordinates(columns, body.path)
    return has_index


def _unnamed_table(body: _Body, numeric: Collection[int]) -> Array:
    """`[N, width]`, with NaN for a column of text, and without a first line in which pandas numbers the columns."""
    columns = body.table(numeric)
    rows = max(map(len, columns.values()), default=0)
    table = np.column_stack([columns.get(position, np.full(rows, np.nan)) for position in range(body.width)])
    follows_index = body.first_cells[0] == "" and _are_column_numbers(body.first_cells[1:])
    # In a table of whole numbers, `0,1,2` may well be a point.
    is_unlike_the_points = _are_column_numbers(body.first_cells) and bool((table != table.round()).any())
    if follows_index or is_unlike_the_points:
        return table[1:]
    return table


def _is_obvious(header: list[Column], coordinates: list[int], intensity: int | None, preamble: Preamble) -> bool:
    """Whether the header is bare words, or says no more than the positions would."""
    if any(UNITS_PER_METRE.get(header[position].unit, 1) != 1 for position in coordinates):
        return False
    are_bare_words = all(re.fullmatch(r"\w+", column.title) for column in header)
    if preamble.is_plain and are_bare_words and {"x", "y", "z"} <= {column.title.lower() for column in header}:
        return True
    return coordinates == [0, 1, 2] and (intensity == 3 or len(header) == 3)


def _units_per_metre(column: Column, path: Path) -> float:
    if column.unit not in ("", *UNITS_PER_METRE):
        problem = f"the column {column.name:.60} is in {column.unit:.20}, which is no known unit of length"
        raise DataError(problem, path=path, fix="export the coordinates in m, cm or mm")
    return UNITS_PER_METRE.get(column.unit, 1.0)


def _cells(line: str, separator: str) -> list[str]:
    """A line that mixes its separators has several numbers in one cell, and is cut at all of them."""
    cells = split_cells(line, separator)
    for cell in cells:
        parts = re.split(r"[,;\s]+", cell.strip(",;"))
        if as_number(cell) is None and all(as_number(part) is not None for part in parts):
            return with_plain_separators(line).split()
    return cells


def _without_empty_end(cells: list[str], least: int) -> list[str]:
    while len(cells) > least and not cells[-1]:
        cells = cells[:-1]
    return cells


def _without_empty_titles(header: list[Column]) -> list[Column]:
    """Less those at the end, where a line ends in a separator."""
    return header[: len(_without_empty_end([column.title for column in header], least=0))]


def _counts_rows(values: Array, fewest: int) -> bool:
    return len(values) >= fewest and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _are_column_numbers(cells: list[str]) -> bool:
    return cells == [str(position) for position in range(len(cells))]


def _hexadecimal(cell: str) -> float:
    value = as_number(cell.strip())
    if value is None:
        raise ValueError("not a number")
    return value
