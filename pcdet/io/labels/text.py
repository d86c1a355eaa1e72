"""Label tables. Unless a header says otherwise, each line has `x y z dx dy dz heading name`, as in OpenPCDet."""

import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.config.text import read_text
from pcdet.errors import DataError
from pcdet.io.cells import (
    BLANKS,
    UNITS_PER_METRE,
    Column,
    as_number,
    count_numbers,
    header_columns,
    quoted_if_needed,
    separator_of,
    split_cells,
    tidy_text,
    without_comment,
)
from pcdet.io.labels.boxes import MAX_BOXES, Label, Labels, as_labels, is_dont_care
from pcdet.io.rows import MAX_BYTES, Row, with_plain_separators
from pcdet.structures.geometry import Array


def _position_keys(axis: str) -> tuple[str, ...]:
    prefixes = ("", "c", "center", "centre", "centroid", "pos", "position", "location", "t")
    return (*(prefix + axis for prefix in prefixes), f"{axis}center", f"{axis}centre")


# What a header may call each of a box's numbers, best first, as keys of columns.
_SYNONYMS = {
    "x": _position_keys("x"),
    "y": _position_keys("y"),
    "z": _position_keys("z"),
    "dx": ("dx", "length", "l", "sizex", "scalex", "dimx", "xsize"),
    "dy": ("dy", "width", "w", "sizey", "scaley", "dimy", "ysize"),
    "dz": ("dz", "height", "h", "sizez", "scalez", "dimz", "zsize"),
    "heading": ("heading", "headingangle", "yaw", "rotationz", "rotz", "rz", "theta", "angle", "rotation", "rot"),
}
COLUMNS = tuple(_SYNONYMS)
_CLASS_KEYS = (
    "classname",
    "categoryname",
    "labelname",
    "class",
    "category",
    "label",
    "type",
    "objecttype",
    "cls",
    "name",
    "classid",
    "categoryid",
    "labelid",
    "typeid",
)
_NOT_A_CLASS = re.compile(r"^$|id$|index|track|frame|score|conf|time")  # in the key of a column
_TRACK_KEYS = ("trackid", "trackingid", "track", "instanceid", "objectid", "objid")
_SCORE_KEYS = ("score", "confidence", "conf", "probability")
_FRAME_KEYS = ("frame", "frameid")
_UNITS_PER_RADIAN = dict.fromkeys(("rad", "radians"), 1.0) | dict.fromkeys(("deg", "degrees", "°"), 180 / math.pi)

_MOST_TITLE_LINES = 50
_FEWEST_TRACK_IDS = 3  # for different numbers after the names to be taken for those
_FIX = f"write: {' '.join(COLUMNS)} name"
_HEADER_FIX = f"add a header line that names every column, such as: {' '.join(COLUMNS)} name track_id"


class _Table(NamedTuple):
    """A label file's lines.

    Attributes:
        header: The columns, or none if no line names a box's seven numbers.
        rows: The lines after that, or after any titles.
    """

    header: list[Column]
    rows: list[Row]


def read_text_labels(path: Path) -> Labels:
    """Read a frame's labels.

    Without a header, the name may come first or last, and may have spaces. With one, the columns may come in any order
    and have units, a track id is kept, and further columns are passed over.
    """
    header, rows = _read_table(path)
    if not header:
        return as_labels(_unnamed_labels(rows), path)
    return as_labels(_named_labels(header, rows, path), path)


def read_text_scores(path: Path) -> Array | None:
    """The score of each of the file's labels, `[N]`, or None if no column of its header is called so."""
    header, rows = _read_table(path)
    while header and not header[-1].title:  # the line ends in a separator
        header = header[:-1]
    position = _find(header, _SCORE_KEYS)
    if position is None:
        return None
    class_position = _class_position(header, _box_positions(header), path)
    rows = [_with_a_cell_for_each(row, len(header), class_position) for row in rows]
    scores = []
    for row in rows:
        score = as_number(row.fields[position])
        if score is None or not math.isfinite(score):
            raise row.error(f"the score is {row.fields[position]!r:.40}, which is not a finite number", "correct it")
        if not is_dont_care(row.fields[class_position]):
            scores.append(score)
    return np.array(scores)


def has_label_header(path: Path) -> bool:
    """Whether one of the file's first lines names a box's seven numbers."""
    lines = itertools.islice(_lines(path), _MOST_TITLE_LINES)
    return any(_box_positions(header_columns(line)) for _, line in lines)


def format_text_labels(labels: Labels) -> str:
    """Write the text of a label file. Velocities are left out. Track ids come last, and bring a header."""
    lines = []
    if labels.track_ids is not None:
        lines.append(f"{' '.join(COLUMNS)} name track_id\n")
    for name, box, track_id in labels.as_list():
        cells = [*(f"{value:.4f}" for value in box), quoted_if_needed(name)]
        if labels.track_ids is not None:
            cells.append(quoted_if_needed(track_id) or '""')
        lines.append(" ".join(cells) + "\n")
    return "".join(lines)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    return enumerate(io.StringIO(tidy_text(read_text(path, DataError, MAX_BYTES))), start=1)


def _read_table(path: Path) -> _Table:
    header: list[Column] = []
    titles: list[Row] = []
    rows: list[Row] = []
    separator = BLANKS
    for number, line in _lines(path):
        content = without_comment(line)
        cells = split_cells(content, separator)
        if count_numbers(cells) < 7:  # most lines are spelt like the one before
            separator = separator_of(content)
            cells = split_cells(content, separator)
        if count_numbers(cells) < 7 <= count_numbers(with_plain_separators(content).split()):  # mixed separators
            cells = with_plain_separators(content).split()

        is_text = not rows and count_numbers(cells) < 4 and number <= _MOST_TITLE_LINES
        if is_text and _box_positions(header_columns(line)):
            header = header_columns(line)
        elif is_text and _is_row_of_units(cells, header):
            header = [
                column._replace(unit=cell.strip("()[]").lower()) for column, cell in zip(header, cells, strict=True)
            ]
        elif is_text and any(cells) and not header:
            titles.append(Row(path, number, cells))
        elif any(cells):
            rows.append(Row(path, number, cells))
        if len(rows) > MAX_BOXES:  # one more than the limit is enough to refuse the file
            break

    if not header:
        _check_titles(titles, rows)
    return _Table(header, rows)


def _check_titles(titles: Sequence[Row], rows: Sequence[Row]) -> None:
    """A header is never passed over as a title, and a file of nothing but text is no empty frame."""
    for title in titles:
        keys = {Column.titled(cell).key for cell in title.fields}
        named = sum(not keys.isdisjoint(synonyms) for synonyms in _SYNONYMS.values())
        is_like_a_row = len(title.fields) >= 7 and any(len(row.fields) == len(title.fields) for row in rows[:1])
        if named >= 3 or is_like_a_row or not rows or as_number(title.fields[0]) is not None:
            raise title.error("the line is neither a box nor a header that names a box's seven numbers", _FIX)


def _is_row_of_units(cells: Sequence[str], header: Sequence[Column]) -> bool:
    positions = _box_positions(header)
    if not positions or len(cells) != len(header):
        return False
    return all(cells[position].strip("()[]").lower() in UNITS_PER_METRE for position in positions[:6])


def _find(header: Sequence[Column], keys: Sequence[str]) -> int | None:
    """The position of the column with the first of these keys that any has."""
    present = [column.key for column in header]
    return next((present.index(key) for key in keys if key in present), None)


def _box_positions(header: Sequence[Column]) -> list[int]:
    """Where a box's seven numbers are, or nothing if one is not there."""
    found = [_find(header, synonyms) for synonyms in _SYNONYMS.values()]
    positions = [position for position in found if position is not None]
    if len(positions) < len(COLUMNS):
        return []
    return positions


def _named_labels(header: list[Column], rows: list[Row], path: Path) -> list[Label]:
    while not header[-1].title:  # the line ends in a separator
        header = header[:-1]
    positions = _box_positions(header)
    divisors = _divisors([header[position] for position in positions], path)
    if len(header) == len(COLUMNS):  # the class is at one end, and has no title
        split_rows = _split_off_names(rows)
        return [
            _label(row, name, [cells[position] for position in positions], divisors) for row, name, cells in split_rows
        ]

    class_position = _class_position(header, positions, path)
    rows = [_with_a_cell_for_each(row, len(header), class_position) for row in rows]
    frame_position = _find(header, _FRAME_KEYS)
    if frame_position is not None and len({row.fields[frame_position] for row in rows}) > 1:
        raise DataError("the table holds the labels of several frames", path=path, fix="write one file for each scan")
    track_position = _find(header, _TRACK_KEYS)
    labels = []
    for row in rows:
        label = _label(row, row.fields[class_position], [row.fields[position] for position in positions], divisors)
        if track_position is not None:
            label = label._replace(track_id=row.fields[track_position])
        labels.append(label)
    return labels


def _class_position(header: Sequence[Column], box_positions: Sequence[int], path: Path) -> int:
    position = _find(header, _CLASS_KEYS)
    if position is not None:
        return position
    others = [
        position
        for position, column in enumerate(header)
        if position not in box_positions and not _NOT_A_CLASS.search(column.key)
    ]
    if len(others) != 1:
        titles = ", ".join(column.title for column in header)
        raise DataError(
            f"the header does not say which column has the class: {titles:.300}", path=path, fix="call it class"
        )
    return others[0]


def _with_a_cell_for_each(row: Row, width: int, class_position: int) -> Row:
    """Words that are too many belong to the class name, unless one is a number."""
    cells = row.fields
    while len(cells) > width and not cells[-1]:
        cells = cells[:-1]
    end = class_position + 1 + len(cells) - width
    words = cells[class_position:end]
    is_last_column = end == len(cells)  # there `pallet 2` is as plain as without a header
    has_stray_number = len(words) > 1 and count_numbers(words[: len(words) - is_last_column]) > 0
    if len(cells) < width or has_stray_number:
        raise row.error(
            f"the line has {len(cells)} fields, and the header {width}", "put quotes around a name with blanks"
        )
    return row._replace(fields=[*cells[:class_position], " ".join(words), *cells[end:]])


def _divisors(box_columns: Sequence[Column], path: Path) -> list[float]:
    """For each of a box's numbers, its units in a metre or a radian."""
    divisors = []
    for column, units in zip(box_columns, [*[UNITS_PER_METRE] * 6, _UNITS_PER_RADIAN], strict=True):
        if column.unit and column.unit not in units:
            problem = f"the column {column.name:.60} is in {column.unit:.20}, which is not known"
            raise DataError(problem, path=path, fix=f"use one of {', '.join(units)}")
        divisors.append(units.get(column.unit, 1.0))
    return divisors


def _unnamed_labels(rows: Sequence[Row]) -> list[Label]:
    return [_label(row, name, cells, [1.0] * 7) for row, name, cells in _split_off_names(rows)]


def _split_off_names(rows: Sequence[Row]) -> list[tuple[Row, str, list[str]]]:
    """Each row with its class name, from either end of the line, and its other seven fields."""
    rows = [row._replace(fields=[cell for cell in row.fields if cell]) for row in rows]
    numbered_first = _has_class_numbers_first(rows)
    result = []
    last_words = []
    for row in rows:
        cells = row.fields
        if len(cells) < 8:
            raise row.error(f"the line has {len(cells)} fields, and a label has 8", _FIX)
        ends_in_a_box = count_numbers([cells[-7], cells[-1]]) == 2
        if numbered_first or (as_number(cells[0]) is None and ends_in_a_box):
            words, numbers = cells[:-7], cells[-7:]
            beside_numbers = words[-1]
        else:
            numbers, words = cells[:7], cells[7:]
            beside_numbers = words[0]
        if len(words) > 1 and as_number(beside_numbers) is not None:
            raise row.error("the line has more than 7 numbers", f"{_HEADER_FIX}; or put the name in quotes")
        if len(words) > 1 and as_number(words[-1]) is not None:
            last_words.append(words[-1])
        result.append((row, " ".join(words), numbers))

    # `pallet 2` is a name, but not if every line has another number there, or a fraction.
    are_ids = len(set(last_words)) == len(rows) >= _FEWEST_TRACK_IDS
    if are_ids or (len(last_words) == len(rows) > 0 and not all(word.isdecimal() for word in last_words)):
        raise rows[0].error("each class name is followed by a number, such as a track id or a score", _HEADER_FIX)
    return result


def _has_class_numbers_first(rows: Sequence[Row]) -> bool:
    """In a table of eight numbers, the class is at the end that has whole numbers. That is the last, if both have."""
    if not rows or any(len(row.fields) != 8 or count_numbers(row.fields) != 8 for row in rows):
        return False

    def is_whole(position: int) -> bool:
        return all((as_number(row.fields[position]) or 0.0).is_integer() for row in rows)

    return is_whole(0) and not is_whole(-1)


def _label(row: Row, name: str, cells: Sequence[str], divisors: Sequence[float]) -> Label:
    box = []
    for column, cell, divisor in zip(COLUMNS, cells, divisors, strict=True):
        value = as_number(cell)
        if value is None or not math.isfinite(value):
            problem = f"{column} is {cell!r:.40}, which is not a finite number"
            raise row.error(problem, "correct the value, or remove the line")
        box.append(value / divisor)
    if min(box[3:6]) <= 0 and not is_dont_care(name):
        raise row.error("dx, dy and dz must be positive", "correct them, or remove the line")
    return Label(name, box)
