"""Text files of short rows, however an editor or a spreadsheet saved them."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pcdet.config.text import read_text
from pcdet.errors import DataError

MAX_BYTES = 16 << 20

_LONGEST_LINE = 1 << 16
_TO_BLANKS = str.maketrans(';"', "  ")
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # and not a spreadsheet's error, such as #DIV/0!
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")


class Row(NamedTuple):
    """A line's fields, with its place for messages.

    Attributes:
        path: The file.
        line: The line's number, counted from 1.
        fields: Its words and numbers, as text. There is at least one.
    """

    path: Path
    line: int
    fields: list[str]

    def error(self, problem: str, fix: str) -> DataError:
        """Make an error about this line."""
        return DataError(problem, path=self.path, line=self.line, fix=fix)

    def is_numeric(self, column: int) -> bool:
        """Whether that field is a number, which may be NaN or infinite."""
        return _as_number(self.fields[column]) is not None

    def has_numbers(self) -> bool:
        """Whether any field is a number. In a header none is."""
        return any(_as_number(field) is not None for field in self.fields)

    def numbers(self, start: int = 0, names: Sequence[str] = (), finite: bool = True) -> list[float]:
        """Convert fields that must be numbers.

        Args:
            start: The first of them. They go to the end of the line.
            names: Their names, for the message.
            finite: Whether NaN and infinity are refused.

        Raises:
            DataError: About the first field that is not such a number.
        """
        fields = self.fields[start:]
        try:
            values = list(map(float, fields))
        except ValueError:
            self._check_each(fields, names, finite)
            raise
        if finite and not math.isfinite(sum(values)):
            self._check_each(fields, names, finite)
        return values

    def _check_each(self, fields: list[str], names: Sequence[str], finite: bool) -> None:
        """Go through the fields one by one, which is slower, to name the one at fault."""
        for column, field in enumerate(fields):
            value = _as_number(field)
            if value is not None and (math.isfinite(value) or not finite):
                continue
            name = f"value {column + 1}"
            if column < len(names):
                name = names[column]
            problem = f"{name} is {field!r:.40}, which is not a finite number"
            raise self.error(problem, "correct the value, or remove the line") from None


def read_rows(path: Path) -> Iterator[Row]:
    """Read a file as `split_rows` reads text."""
    return split_rows(read_text(path, DataError, MAX_BYTES), path)


def split_rows(text: str, path: Path, first_line: int = 1) -> Iterator[Row]:
    """Split text, which begins on `first_line` of the file `path`, into rows.

    Fields are separated by blanks, commas or semicolons. Blank lines and `#` comments are skipped.
    """
    text = text.replace("\N{MINUS SIGN}", "-")
    text = text.replace("\ufeff", "")  # files that were joined keep their byte-order marks
    for number, line in enumerate(io.StringIO(text), first_line):
        if "#" in line:
            line = _COMMENT.split(line, maxsplit=1)[0]
        fields = with_plain_separators(line).split()
        if fields:
            yield Row(path, number, fields)


def with_plain_separators(text: str) -> str:
    """Put blanks between the fields, and points in the numbers.

    `text` is one line, or lines that are all spelt like the first one that has a comma.
    """
    if "," not in text and ";" not in text and '"' not in text:
        return text
    without_semicolons = text.translate(_TO_BLANKS)
    if _has_decimal_commas(_first_line_with_comma(text)):
        return without_semicolons.replace(",", ".")
    return without_semicolons.replace(",", " ")


def _first_line_with_comma(text: str) -> str:
    """It is found without splitting the text, which may be a whole scan."""
    comma = max(0, text.find(","))
    start = text.rfind("\n", 0, comma) + 1
    return text[start : start + _LONGEST_LINE].partition("\n")[0]


def _has_decimal_commas(line: str) -> bool:
    """Between other separators, a comma inside a number is its decimal mark."""
    fields = line.translate(_TO_BLANKS).split()
    return len(fields) > 2 and all("," not in field or _DECIMAL_COMMA.fullmatch(field) for field in fields)


def _as_number(field: str) -> float | None:
    try:
        return float(field)
    except ValueError:
        return None
