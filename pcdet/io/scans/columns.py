"""Scans that are only a table of numbers: `.bin`, `.npy` and text."""

import itertools
import re
from pathlib import Path

import numpy as np

from pcdet.config.text import read_text
from pcdet.errors import DataError
from pcdet.io.npy import NPY_ERRORS
from pcdet.io.points import check_point_count, read_scan
from pcdet.io.rows import split_rows
from pcdet.io.scans.cloud import MAX_COLUMNS, MAX_TEXT_BYTES, Cloud, check_claim, parse_table
from pcdet.structures.geometry import Array

_WIDTHS = range(3, 17)  # that a .bin file is tried with
_SAMPLED_VALUES = 1 << 15


def read_bin(path: Path, columns: int | None) -> Cloud:
    """float32, or float64 if the bytes make sense only as that."""
    with path.open("rb") as file:
        start = file.read(4 * _SAMPLED_VALUES)
    single, double = (np.frombuffer(start, dtype, len(start) // size) for dtype, size in (("<f4", 4), ("<f8", 8)))
    sample = double if _absurd_share(single[::2]) > 0.1 > 10 * _absurd_share(double) else single
    columns = columns or _likely_columns(sample, path.stat().st_size // sample.itemsize)
    return Cloud.from_columns(read_scan(path, columns, sample.dtype), path)


def _absurd_share(values: Array) -> float:
    with np.errstate(invalid="ignore"):
        size = np.abs(values)
        return float(np.sum((size > 1e16) & (size < np.inf) | (size < 1e-16) & (size > 0)) / max(1, len(values)))


def _likely_columns(sample: Array, total: int) -> int:
    """The width at which the columns differ most from each other. Its multiples do as well, so the least one wins."""
    widths = [width for width in _WIDTHS if total % width == 0]
    if len(widths) < 2 or len(sample) < 8 * widths[-1]:
        return 4 if 4 in widths or not widths else widths[0]
    finite = np.nan_to_num(sample)
    ranks = [np.searchsorted(np.sort(own), own) / len(own) for own in (finite, np.abs(finite))]

    def contrast(width: int) -> float:
        return sum(own[: len(own) // width * width].reshape(-1, width).mean(0).var() for own in ranks)

    contrasts = {width: contrast(width) for width in widths}
    return next(width for width in widths if contrasts[width] >= 0.9 * max(contrasts.values()))


def read_npy(path: Path) -> Cloud:
    """Rows, an image of points, the transpose of rows, or a record array."""
    try:
        with np.errstate(over="ignore"):
            stored = np.lib.format.open_memmap(path, "r")
    except NPY_ERRORS as error:
        problem = f"the file is cut off, or not an array of numbers ({error!s:.80})"
        raise DataError(problem, path=path, fix="write it again with numpy.save") from error
    if names := stored.dtype.names:
        check_point_count(path, stored.size)
        return Cloud.from_fields({n: np.array(stored[n]).ravel() for n in names if stored.dtype[n].kind in "fiu"}, path)
    if stored.size == 0:
        return Cloud.from_columns(np.zeros((0, max(3, stored.shape[-1]))), path)
    values = stored.reshape(-1, stored.shape[-1]) if stored.ndim == 3 else stored
    values = values.T if values.ndim == 2 and len(values) in _WIDTHS and values.shape[1] > 4 * _WIDTHS[-1] else values
    check_point_count(path, len(values) if values.ndim else 0)
    return Cloud.from_columns(np.array(values), path)


def read_text_columns(path: Path) -> Cloud:
    """Before the numbers there may be a line of column names, and a line with their count."""
    text = read_text(path, DataError, MAX_TEXT_BYTES)
    check_point_count(path, text.count("\n"))
    names, claimed = [], 0
    for row in itertools.islice(split_rows(re.sub(r"\A\s*(//|#)(?=\W*[xX]\b)", "", text[:100_000]), path), 100):
        ends_in_numbers = len(row.fields) >= 3 and all(map(row.is_numeric, range(len(row.fields))[-2:]))
        if not row.is_numeric(0) and not ends_in_numbers:  # a damaged first point is no title
            names = [name.strip("/") for name in row.fields if not re.fullmatch(r"[(\[].*[)\]]", name)]
        elif len(row.fields) == 1 and row.fields[0].isdigit():
            claimed = int(row.fields[0][:20])
        elif 3 <= len(row.fields) <= MAX_COLUMNS:
            table = parse_table(text.split("\n", row.line - 1)[-1], path, row.line, len(row.fields))
            check_claim(path, claimed, len(table), "points")
            if len(names) == table.shape[1] and {"x", "y", "z"} <= {name.lower() for name in names}:
                return Cloud.from_fields(dict(zip(names, table.T, strict=True)), path)
            return Cloud.from_columns(table, path)
        else:
            raise row.error(f"the line has {len(row.fields)} values", "write x y z, then any other values")
    check_claim(path, claimed, 0, "points")
    if len(text.split("\n")) > 3 and text.strip():
        raise DataError("the file has no rows of numbers", path=path, fix="check that it is a scan")
    return Cloud.from_columns(np.zeros((0, 3)), path)
