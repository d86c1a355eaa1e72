"""Text files of short rows, however an editor or a spreadsheet saved them."""

import contextlib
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
    path: Path
    line: int
    fields: list[str]

    def error(self, problem: str, fix: str) -> DataError:
        return DataError(problem, path=self.path, line=self.line, fix=fix)

    def is_numeric(self, column: int) -> bool:
        return _number(self.fields[column]) is not None

    def numbers(self, start: int = 0, names: Sequence[str] = (), finite: bool = True) -> list[float]:
        """The fields from `start` on, which must be numbers. `names` are theirs, for the message."""
        with contextlib.suppress(ValueError):
            values = list(map(float, self.fields[start:]))
            if not finite or math.isfinite(sum(values)):
                return values
        for column, field in enumerate(self.fields[start:]):
            if (value := _number(field)) is None or (finite and not math.isfinite(value)):
                name = names[column] if column < len(names) else f"value {column + 1}"
                problem = f"{name} is {field!r:.40}, which is not a finite number"
                raise self.error(problem, "correct the value, or remove the line")
        return values


def _number(field: str) -> float | None:
    try:
        return float(field)
    except ValueError:
        return None


def _has_decimal_commas(line: str) -> bool:
    """Between other separators, a comma inside a number is its decimal mark."""
    fields = line.translate(_TO_BLANKS).split()
    return len(fields) > 2 and all("," not in field or _DECIMAL_COMMA.fullmatch(field) for field in fields)


def with_plain_separators(text: str) -> str:
    """Blanks between the fields and points in the numbers, for a line, or for lines that are spelt like the first."""
    if "," not in text and ";" not in text and '"' not in text:
        return text
    start = text.rfind("\n", 0, max(0, text.find(","))) + 1
    decimal = _has_decimal_commas(text[start : start + _LONGEST_LINE].partition("\n")[0])
    return text.translate(_TO_BLANKS).replace(",", "." if decimal else " ")


def split_rows(text: str, path: Path, first_line: int = 1) -> Iterator[Row]:
    """Fields are separated by blanks, commas or semicolons. Blank lines and `#` comments are skipped."""
    lines = io.StringIO(text.replace("\N{MINUS SIGN}", "-").replace("\ufeff", ""))
    for number, line in enumerate(lines, first_line):
        if fields := with_plain_separators(_COMMENT.split(line, maxsplit=1)[0] if "#" in line else line).split():
            yield Row(path, number, fields)


def read_rows(path: Path) -> Iterator[Row]:
    return split_rows(read_text(path, DataError, MAX_BYTES), path)
