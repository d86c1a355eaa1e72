"""A scan as its file has it, and what the readers share."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pcdet.errors import DataError
from pcdet.io.points import check_point_count
from pcdet.io.rows import split_rows, with_plain_separators
from pcdet.structures.geometry import Array

MAX_COLUMNS = 1024
MAX_TEXT_BYTES = 2 << 30
_MAX_HEADER_BYTES = 1 << 20
_INTENSITY = ("intensity", "intensities", "scalar_intensity", "reflectance", "reflectivity", "remission", "signal", "i")


@dataclass(frozen=True)
class Cloud:
    xyz: Array  # [N, 3] float32 or float64, in the file's coordinates. A missing return may be NaN
    fields: dict[str, Array]  # the other values, [N] each, under lower-case names
    named: bool = True  # false if the file gives only positions; the fourth column is then `intensity`

    @classmethod
    def from_columns(cls, values: Array, path: Path | None = None) -> "Cloud":
        if values.ndim != 2 or not 3 <= values.shape[1] <= MAX_COLUMNS or values.dtype.kind not in "fiu":
            problem = f"a scan needs a row of numbers for each point, not {values.dtype} of shape {list(values.shape)}"
            raise DataError(problem, path=path, fix="give x, y and z first, then any other values")
        names = ["intensity", *(f"column_{number}" for number in range(5, values.shape[1] + 1))]
        return cls(_floating(values[:, :3]), dict(zip(names, values.T[3:], strict=False)), named=False)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Array], path: Path | None = None) -> "Cloud":
        others = {name.lower(): values for name, values in fields.items()}
        if missing := [axis for axis in "xyz" if axis not in others]:
            problem = f"the scan has no field {missing[0]}; it has {', '.join(others):.200}"
            raise DataError(problem, path=path, fix="export it with x, y and z")
        if name := next((name for name in _INTENSITY if name in others), None):
            others["intensity"] = others.pop(name)
        return cls(_floating(np.stack([others.pop(axis) for axis in "xyz"], axis=1)), others)

    def __len__(self) -> int:
        return len(self.xyz)

    def features(self, names: Sequence[str]) -> list[Array | None]:
        """Those after x, y and z: by name, or by position if the file has no names."""
        if self.named:
            return [self.fields.get(name.lower()) for name in names]
        return [*self.fields.values(), *[None] * len(names)][: len(names)]


def _floating(values: Array) -> Array:
    return np.array(values, np.float32 if values.dtype.itemsize <= 4 and values.dtype.kind == "f" else np.float64)


def header_lines(file: BinaryIO, path: Path) -> Iterator[list[str]]:
    """The words of each line. Stop taking them at the header's last."""
    while (line := file.readline(_MAX_HEADER_BYTES)) and file.tell() <= _MAX_HEADER_BYTES:
        yield line.decode("utf-8-sig", "replace").split()
    raise DataError("the header has no end", path=path, fix="copy the file again, or check that its suffix is right")


def read_records(file: BinaryIO, path: Path, dtype: np.dtype, count: int) -> Array:
    check_point_count(path, count)
    check_claim(path, count * dtype.itemsize, bytes_left(file, path), "bytes of points")
    return np.frombuffer(file.read(count * dtype.itemsize), dtype)


def bytes_left(file: BinaryIO, path: Path) -> int:
    return max(0, path.stat().st_size - file.tell())


def check_claim(path: Path, claimed: int, present: int, unit: str) -> None:
    if claimed > present:
        problem = f"the scan is cut off: its header claims {claimed:,} {unit}, but it has {present:,}"
        raise DataError(problem, path=path, fix="copy or export it again")


def read_text_table(file: BinaryIO, path: Path, header_size: int, count: int, columns: int, skip: int = 0) -> Array:
    """`[count, columns]`, from the lines after a header of `header_size` lines and `skip` more."""
    check_point_count(path, count)
    if (size := bytes_left(file, path)) > MAX_TEXT_BYTES:
        raise DataError(f"the limit for a text scan is {MAX_TEXT_BYTES:,} bytes", path=path, fix="save it as binary")
    lines = file.read(size).decode("latin-1").splitlines()
    filled = [number for number, line in enumerate(lines) if line.strip()][skip : skip + count]
    check_claim(path, count, len(filled), "points")
    if not filled:
        return np.zeros((0, columns))
    return parse_table("\n".join(lines[filled[0] : filled[-1] + 1]), path, header_size + filled[0] + 1, columns)


def parse_table(text: str, path: Path, first_line: int, columns: int) -> Array:
    """float64 `[N, columns]`. `text` has at least one row, and begins on `first_line` of the file."""
    try:
        table = np.loadtxt(io.StringIO(with_plain_separators(text)), comments=None, ndmin=2)
        if table.shape[1] == columns:
            return table
    except ValueError:
        pass
    rows = []  # slowly, to name the line
    for row in split_rows(text, path, first_line):
        if len(row.fields) != columns:
            raise row.error(f"the line has {len(row.fields)} values, not {columns}", "correct it, or remove it")
        rows.append(row.numbers(finite=False))
    return np.array(rows).reshape(-1, columns)
