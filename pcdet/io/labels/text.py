"""OpenPCDet's custom labels: `x y z dx dy dz heading name` on each line."""

import itertools
from pathlib import Path

from pcdet.io.labels.boxes import MAX_BOXES, Entry, Labels, as_labels, is_dont_care, name_key
from pcdet.io.rows import Row, read_rows

# What a header may call each of a box's numbers.
_SYNONYMS = {
    "x": ("x", "cx", "centerx", "centrex"),
    "y": ("y", "cy", "centery", "centrey"),
    "z": ("z", "cz", "centerz", "centrez"),
    "dx": ("dx", "l", "length"),
    "dy": ("dy", "w", "width"),
    "dz": ("dz", "h", "height"),
    "heading": ("heading", "headingangle", "yaw", "angle", "rotation", "rot", "rz", "theta"),
}
COLUMNS = tuple(_SYNONYMS)
_FIX = f"write: {' '.join(COLUMNS)} name"


def read_text_labels(path: Path) -> Labels:
    """Read a frame's labels.

    The name may come first, and may have spaces. A header line may give the numbers another order.
    """
    # Enough for a header, and for one box more than the limit.
    rows = list(itertools.islice(read_rows(path), MAX_BOXES + 2))
    columns = COLUMNS
    if rows and not rows[0].has_numbers():
        columns = _parse_header(rows[0])
        rows = rows[1:]
    return as_labels([_parse_line(row, columns) for row in rows], path)


def _parse_header(header: Row) -> tuple[str, ...]:
    """`COLUMNS`, in the order in which the file has them."""
    columns = []
    for field in header.fields:
        columns += [column for column, synonyms in _SYNONYMS.items() if name_key(field) in synonyms]
    if sorted(columns) != sorted(COLUMNS):
        raise header.error("the line is neither a box nor a header that names a box's seven numbers", _FIX)
    if len(header.fields) > 8:
        raise header.error("the header has more columns than a box's seven and its name", _FIX)
    return tuple(columns)


def _parse_line(row: Row, columns: tuple[str, ...]) -> Entry:
    name, number_fields = _split_off_name(row)
    numbers = row._replace(fields=number_fields).numbers(names=columns)
    box = [numbers[columns.index(column)] for column in COLUMNS]
    if min(box[3:6]) <= 0 and not is_dont_care(name):
        raise row.error("dx, dy and dz must be positive", "correct them, or remove the line")
    return name, box


def _split_off_name(row: Row) -> tuple[str, list[str]]:
    """The class name, from either end of the line, and the other seven fields."""
    if len(row.fields) < 8:
        raise row.error(f"the line has {len(row.fields)} fields, and a label has 8", _FIX)

    name_comes_first = not row.is_numeric(0) and row.is_numeric(-1) and row.is_numeric(-7)
    if name_comes_first:
        words = row.fields[:-7]
        number_fields = row.fields[-7:]
        beside_numbers = -8
    else:
        words = row.fields[7:]
        number_fields = row.fields[:7]
        beside_numbers = 7

    if len(words) > 1 and row.is_numeric(beside_numbers):
        fix = f"{_FIX}; a name that has spaces cannot begin with a number"
        raise row.error("the line has more than 7 numbers", fix)
    return " ".join(words), number_fields


def format_text_labels(labels: Labels) -> str:
    """Write the text of a label file. Velocities are left out."""
    lines = []
    for box, name in zip(labels.boxes[:, :7].tolist(), labels.names, strict=True):
        numbers = " ".join(f"{value:.4f}" for value in box)
        lines.append(f"{numbers} {name}\n")
    return "".join(lines)
