"""OpenPCDet's custom labels: `x y z dx dy dz heading name` on each line."""

import itertools
from pathlib import Path

from pcdet.io.labels.boxes import MAX_BOXES, Entry, Labels, as_labels, name_key
from pcdet.io.rows import Row, read_rows

COLUMNS = ("x", "y", "z", "dx", "dy", "dz", "heading")
_SYNONYMS = (
    *((axis, f"c{axis}", f"center{axis}", f"centre{axis}") for axis in "xyz"),
    ("dx", "l", "length"),
    ("dy", "w", "width"),
    ("dz", "h", "height"),
    ("heading", "headingangle", "yaw", "angle", "rotation", "rot", "rz", "theta"),
)
_FIX = f"write: {' '.join(COLUMNS)} name"


def read_text_labels(path: Path) -> Labels:
    """The name may come first, and may have spaces. A header line may give the numbers another order."""
    rows, order = list(itertools.islice(read_rows(path), MAX_BOXES + 2)), list(range(7))
    if rows and not any(map(rows[0].is_numeric, range(len(rows[0].fields)))):
        order = _order(rows.pop(0))
    return as_labels([_entry(row, order) for row in rows], path)


def _order(header: Row) -> list[int]:
    columns = [next((i for i, names in enumerate(_SYNONYMS) if name_key(f) in names), None) for f in header.fields]
    known = [column for column in columns if column is not None]
    if sorted(known) != list(range(7)):
        raise header.error("the line is neither a box nor a header that names a box's seven numbers", _FIX)
    if len(columns) > 8:
        raise header.error("the header has more columns than a box's seven and its name", _FIX)
    return [known.index(column) for column in range(7)]


def _entry(row: Row, order: list[int]) -> Entry:
    if len(row.fields) < 8:
        raise row.error(f"the line has {len(row.fields)} fields, and a label has 8", _FIX)
    name_first = not row.is_numeric(0) and row.is_numeric(-1) and row.is_numeric(-7)
    numbers, words = (row.fields[-7:], row.fields[:-7]) if name_first else (row.fields[:7], row.fields[7:])
    if len(words) > 1 and row.is_numeric(-8 if name_first else 7):
        raise row.error(
            "the line has more than 7 numbers", f"{_FIX}; a name that has spaces cannot begin with a number"
        )
    values = row._replace(fields=numbers).numbers(0, [COLUMNS[order.index(place)] for place in range(7)])
    box, name = [values[place] for place in order], " ".join(words)
    if min(box[3:6]) <= 0 and name_key(name) != "dontcare":
        raise row.error("dx, dy and dz must be positive", "correct them, or remove the line")
    return name, box


def format_text_labels(labels: Labels) -> str:
    lines = zip(labels.boxes[:, :7].tolist(), labels.names, strict=True)
    return "".join(f"{' '.join(f'{value:.4f}' for value in box)} {name}\n" for box, name in lines)
