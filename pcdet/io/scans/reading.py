"""What the readers share: headers, the points that follow them, and checks of what a header claims."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from pcdet.config.text import decode_text
from pcdet.errors import DataError
from pcdet.io.cells import with_plain_nans
from pcdet.io.points import check_point_count
from pcdet.io.rows import split_rows, with_plain_separators
from pcdet.structures.geometry import Array

MAX_TEXT_BYTES = 2 << 30
_MAX_HEADER_BYTES = 1 << 20


def read_header(file: BinaryIO, path: Path, is_last: Callable[[list[str]], bool]) -> list[list[str]]:
    """Read the words of each line, up to and with the one for which `is_last` holds. `file` is left just after it."""
    lines = []
    while True:
        line = file.readline(_MAX_HEADER_BYTES)
        if not line or file.tell() > _MAX_HEADER_BYTES:
            fix = "copy the file again, or check that its suffix is right"
            raise DataError("the header has no end", path=path, fix=fix)
        words = decode_text(line).split()
        lines.append(words)
        if words and is_last(words):
            return lines


def bytes_left(file: BinaryIO, path: Path) -> int:
    """The bytes between the file's position and its end."""
    return max(0, path.stat().st_size - file.tell())


def check_claim(path: Path, claimed: int, present: int, unit: str) -> None:
    """Refuse a header that claims more than the file has, before anything is allocated for it."""
    if claimed > present:
        problem = f"the scan is cut off: its header claims {claimed:,} {unit}, but it has {present:,}"
        raise DataError(problem, path=path, fix="copy or export it again")


def read_records(file: BinaryIO, path: Path, dtype: np.dtype, count: int) -> Array:
    """Read `count` binary points of the structured type `dtype`, from the file's position."""
    check_point_count(path, count)
    size = count * dtype.itemsize
    check_claim(path, size, bytes_left(file, path), "bytes of points")
    return np.frombuffer(file.read(size), dtype)


class TextLines(NamedTuple):
    """The lines of some points, which begin on `first_line` of their file."""

    text: str
    first_line: int


def read_point_lines(file: BinaryIO, path: Path, header_size: int, count: int, skip: int = 0) -> TextLines:
    """Read the points that follow a header as text.

    Args:
        file: The file, at the end of its header.
        path: Its path.
        header_size: The header's number of lines, so that a message can name a line.
        count: The number of points. Any lines after them are ignored.
        skip: How many lines that are not blank come before the points.
    """
    check_point_count(path, count)
    size = bytes_left(file, path)
    if size > MAX_TEXT_BYTES:
        raise DataError(f"the limit for a text scan is {MAX_TEXT_BYTES:,} bytes", path=path, fix="save it as binary")

    lines = decode_text(file.read(size)).splitlines()
    point_lines = [index for index, line in enumerate(lines) if line.strip()][skip : skip + count]
    check_claim(path, count, len(point_lines), "points")
    if not point_lines:
        return TextLines("", header_size + 1)
    text = "\n".join(lines[point_lines[0] : point_lines[-1] + 1])
    return TextLines(with_plain_nans(text), header_size + point_lines[0] + 1)


def parse_table(lines: TextLines, path: Path, columns: int) -> Array:
    """Parse `[N, columns]` float64."""
    text, first_line = lines
    if not text:
        return np.zeros((0, columns))
    try:
        table = np.loadtxt(io.StringIO(with_plain_separators(text)), comments=None, ndmin=2)
    except ValueError:
        return _parse_line_by_line(text, path, first_line, columns)
    if table.shape[1] != columns:
        return _parse_line_by_line(text, path, first_line, columns)
    return table


def _parse_line_by_line(text: str, path: Path, first_line: int, columns: int) -> Array:
    """Slower than numpy, but it skips comments, and names a line that is wrong."""
    rows = []
    for row in split_rows(text, path, first_line):
        if len(row.fields) != columns:
            raise row.error(f"the line has {len(row.fields)} values, not {columns}", "correct it, or remove it")
        rows.append(row.numbers(finite=False))
    return np.array(rows).reshape(-1, columns)
