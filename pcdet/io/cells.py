"""Lines of a table as programs write them: cells that may be empty, quoted or hold blanks, under names with units."""

import csv
import math
import re
from typing import NamedTuple

BLANKS = " "  # as a separator: any run of spaces and tabs
_SEPARATORS = (";", "\t", ",", BLANKS)
_WORD = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')
_COMMENT = re.compile(r'("[^"]*")|(?:^|(?<=\s))#(?!N/A|[A-Z/0]+[!?]).*')  # and not a spreadsheet's error
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_HEXADECIMAL = re.compile(r"0[xX][0-9a-fA-F]{1,16}")
# As C libraries print them, such as `-nan(ind)` and `1.#QNAN`.
_C_NAN = re.compile(r"[-+]?(nan\(\w*\)|1\.#(?:QNAN|SNAN|IND)\d*)", re.IGNORECASE)
_C_INFINITY = re.compile(r"([-+]?)1\.#INF\d*", re.IGNORECASE)
_MISSING = ("", "NA")  # as pandas and R write a NaN

_NAME_WITH_UNIT = re.compile(r"(.*?)(?:\s*[(\[]([^()\[\]]*)[)\]]|[_/](mm|cm|m|deg|rad))", re.IGNORECASE)
UNITS_PER_METRE = {"m": 1.0, "metre": 1.0, "meter": 1.0, "dm": 10.0, "cm": 100.0, "mm": 1000.0, "ft": 1 / 0.3048}
UNITS_PER_METRE |= {"metres": 1.0, "meters": 1.0, "km": 0.001, "in": 1 / 0.0254}


class Column(NamedTuple):
    """One cell of a header.

    Attributes:
        title: As it is written, such as `Point X (mm)`.
        name: In lower case and without the unit: `point x`.
        unit: In lower case: `mm`. It is empty if there is none.
    """

    title: str
    name: str
    unit: str

    @classmethod
    def titled(cls, title: str) -> "Column":
        """Take a header's cell apart."""
        parts = _NAME_WITH_UNIT.fullmatch(title)
        if parts is None:
            return cls(title, title.lower(), "")
        return cls(title, parts[1].lower(), (parts[2] or parts[3] or "").strip().lower())

    @property
    def key(self) -> str:
        """The name's letters and digits alone, for looking it up."""
        return re.sub(r"[\W_]", "", self.name)


def tidy_text(text: str) -> str:
    """With plain minus signs, and without the byte-order marks that joined files keep."""
    return text.replace("\N{MINUS SIGN}", "-").replace("\ufeff", "")


def without_comment(line: str) -> str:
    """A comment begins at a `#` that is outside quotes, and at the start of the line or after a blank."""
    if "#" not in line:
        return line
    return _COMMENT.sub(lambda found: found[1] or "", line)


def as_number(cell: str) -> float | None:
    """Its value, or None if it is text or is empty. It may be hexadecimal, or have a decimal comma."""
    try:
        return float(cell)
    except ValueError:
        pass
    if _DECIMAL_COMMA.fullmatch(cell):
        return float(cell.replace(",", "."))
    if _HEXADECIMAL.fullmatch(cell):
        return float(int(cell, 16))
    if _C_NAN.fullmatch(cell):
        return math.nan
    infinity = _C_INFINITY.fullmatch(cell)
    if infinity:
        return float(f"{infinity[1]}inf")
    return None


def with_plain_nans(text: str) -> str:
    """With `nan` and `inf` for the other spellings that C libraries print."""
    if "#" not in text and "(" not in text:
        return text
    return _C_INFINITY.sub(r"\1inf", _C_NAN.sub("nan", text))


def is_missing(cell: str) -> bool:
    """Whether it stands for no value."""
    return cell in _MISSING


def count_numbers(cells: list[str]) -> int:
    """How many are numbers."""
    return sum(as_number(cell) is not None for cell in cells)


def separator_of(line: str) -> str:
    """The one that cuts the line into the most numbers. In a line of text, it is the first kind that occurs."""
    present = [separator for separator in _SEPARATORS if len(split_cells(line, separator)) > 1]
    return max(present, key=lambda separator: count_numbers(split_cells(line, separator)), default=BLANKS)


def split_cells(line: str, separator: str) -> list[str]:
    """The cells, without their quotes and the blanks around them."""
    if '"' not in line:
        if separator == BLANKS:
            return line.split()
        return [cell.strip() for cell in line.split(separator)]
    if separator == BLANKS:
        return [plain or quoted.replace('""', '"') for quoted, plain in _WORD.findall(line)]
    try:
        [cells] = csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True)
    except csv.Error:  # a cell past its limit on length
        return [line]
    return [cell.strip() for cell in cells]


def header_columns(line: str) -> list[Column]:
    """The columns that a line would name, if it is a header. It may stand behind `#`, `//` or `%`."""
    line = line.lstrip(" ").lstrip("#/%")
    separator = separator_of(line)
    if separator == BLANKS:
        line = re.sub(r"\s+(?=[(\[])", "", line)  # a unit belongs to the name before it
    return [Column.titled(cell) for cell in split_cells(line, separator)]


def quoted_if_needed(text: str) -> str:
    """As the last cell of a line that blanks separate, so that it reads back the same."""
    words = text.split()
    has_number_among_words = len(words) > 1 and count_numbers(words) > 0
    is_fraction = as_number(text) is not None and not text.isdecimal()
    if has_number_among_words or is_fraction or re.search(r'[#,;"]', text):
        return '"' + text.replace('"', '""') + '"'
    return text
