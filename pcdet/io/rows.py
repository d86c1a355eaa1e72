"""Text files of short rows, however an editor or a spreadsheet saved them."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pcdet.config.text import read_text
from pcdet.errors import DataError

MAX_BYTES = 16 << 20
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")


class Row(NamedTuple):
    path: Path
    line: int
    fields: list[str]

    def error(self, problem: str, fix: str) -> DataError:
        return DataError(problem, path=self.path, line=self.line, fix=fix)

    def numbers(self, start: int = 0, names: Sequence[str] = ()) -> list[float]:
        """The fields from `start` on, which must be finite numbers. `names` are theirs, for the message."""
        values = [_number(field) for field in self.fields[start:]]
        for column, value in enumerate(values):
            if not math.isfinite(value):
                name = names[column] if column < len(names) else f"value {column + 1}"
                problem = f"{name} is {self.fields[start + column]!r:.40}, which is not a finite number"
                raise self.error(problem, "correct the value, or remove the line")
        return values


def _number(field: str) -> float:
    try:
        return float(field)
    except ValueError:
        return math.nan


def _split(line: str) -> list[str]:
    fields = line.split()
    if "," not in line and ";" not in line and '"' not in line:
        return fields
    # Between other separators, a comma inside a number is its decimal mark.
    fields = line.replace(";", " ").replace('"', " ").split()
    if len(fields) > 2 and all("," not in field or _DECIMAL_COMMA.fullmatch(field) for field in fields):
        return [field.replace(",", ".") for field in fields]
    return " ".join(fields).replace(",", " ").split()


def read_rows(path: Path) -> Iterator[Row]:
    """Fields are separated by blanks, commas or semicolons. Blank lines and `#` comments are skipped."""
    text = read_text(path, DataError, MAX_BYTES).replace("\N{MINUS SIGN}", "-").replace("\ufeff", "")
    for number, line in enumerate(text.split("\n"), 1):
        fields = _split(line.partition("#")[0])
        if fields:
            yield Row(path, number, fields)
