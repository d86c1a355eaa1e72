"""Scans as text, with one point on each line: CSV, `.xyz`, `.pts` and the like."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.config.text import read_text
from pcdet.errors import DataError
from pcdet.io.points import check_point_count
from pcdet.io.rows import Row, split_rows
from pcdet.io.scans.cloud import MAX_COLUMNS, Cloud
from pcdet.io.scans.reading import MAX_TEXT_BYTES, check_claim, parse_table

# How far the first point is looked for.
_PREAMBLE_CHARACTERS = 100_000
_PREAMBLE_ROWS = 100

_COMMENT_MARK_BEFORE_NAMES = re.compile(r"\A\s*(//|#)(?=\W*[xX]\b)")  # as in `//X Y Z` and `# x y z`
_UNIT = re.compile(r"[(\[].*[)\]]")  # as in `X (m)`


class _Preamble(NamedTuple):
    """What comes before the points."""

    names: list[str]  # the words of the last line of text, which may name the columns
    claimed_points: int
    first_point: Row | None


def read_text_columns(path: Path) -> Cloud:
    """Read rows of numbers. Before them there may be titles, a line of column names, and a line with their count."""
    text = read_text(path, DataError, MAX_TEXT_BYTES)
    line_ends = text.count("\n")
    check_point_count(path, line_ends)

    names, claimed_points, first_point = _read_preamble(text, path)
    if first_point is None:
        check_claim(path, claimed_points, 0, "points")
        if line_ends >= 3 and text.strip():  # more than the header of an empty scan
            raise DataError("the file has no rows of numbers", path=path, fix="check that it is a scan")
        return Cloud.from_columns(np.zeros((0, 3)), path)

    body = text.split("\n", first_point.line - 1)[-1]
    table = parse_table(body, path, first_point.line, len(first_point.fields))
    check_claim(path, claimed_points, len(table), "points")

    names_the_axes = {"x", "y", "z"} <= {name.lower() for name in names}
    if names_the_axes and len(names) == table.shape[1]:
        return Cloud.from_fields(dict(zip(names, table.T, strict=True)), path)
    return Cloud.from_columns(table, path)


def _read_preamble(text: str, path: Path) -> _Preamble:
    start = _COMMENT_MARK_BEFORE_NAMES.sub("", text[:_PREAMBLE_CHARACTERS])
    names = []
    claimed_points = 0
    for row in itertools.islice(split_rows(start, path), _PREAMBLE_ROWS):
        if _is_title(row):
            names = [field.strip("/") for field in row.fields if not _UNIT.fullmatch(field)]
        elif len(row.fields) == 1 and row.fields[0].isdigit():
            claimed_points = int(row.fields[0][:20])
        elif 3 <= len(row.fields) <= MAX_COLUMNS:
            return _Preamble(names, claimed_points, row)
        else:
            raise row.error(f"the line has {len(row.fields)} values", "write x y z, then any other values")
    return _Preamble(names, claimed_points, None)


def _is_title(row: Row) -> bool:
    """A line that begins with a word is one, unless it ends in numbers: a damaged first point is no title."""
    if row.is_numeric(0):
        return False
    ends_in_numbers = len(row.fields) >= 3 and row.is_numeric(-2) and row.is_numeric(-1)
    return not ends_in_numbers
