"""Scans that are only a binary table of numbers: `.bin` and `.npy`."""

from pathlib import Path

import numpy as np

from pcdet.errors import DataError
from pcdet.io.npy import NPY_ERRORS
from pcdet.io.points import check_point_count, read_scan
from pcdet.io.scans.cloud import NUMERIC_KINDS, Cloud
from pcdet.structures.geometry import Array

_PLAUSIBLE_WIDTHS = range(3, 17)  # values for each point
_USUAL_WIDTH = 4  # KITTI's: x, y, z, intensity
_SAMPLED_BYTES = 1 << 17
_FEWEST_SAMPLED_ROWS = 8


def read_bin(path: Path, columns: int | None) -> Cloud:
    """Read bare floats. The file says neither their type nor their columns, so its first values are examined."""
    with path.open("rb") as file:
        sample = _as_likely_floats(file.read(_SAMPLED_BYTES))
    if not columns:
        value_count = path.stat().st_size // sample.itemsize
        columns = _likely_columns(sample, value_count)
    return Cloud.from_columns(read_scan(path, columns, sample.dtype), path)


def _as_likely_floats(data: bytes) -> Array:
    """The bytes as float32, or as float64 if they make sense only as that."""
    singles = np.frombuffer(data, "<f4", len(data) // 4)
    doubles = np.frombuffer(data, "<f8", len(data) // 8)
    # The low half of a float64 is the end of its mantissa, which as a float32 has any exponent at all.
    low_halves = singles[::2]
    if _absurd_share(low_halves) > 0.1 and _absurd_share(doubles) < 0.01:
        return doubles
    return singles


def _absurd_share(values: Array) -> float:
    """The share of values that are too large or too small for any measurement."""
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(values)
        is_huge = (magnitudes > 1e16) & (magnitudes < np.inf)
        is_tiny = (magnitudes < 1e-16) & (magnitudes > 0)
    return float(np.sum(is_huge | is_tiny) / max(1, len(values)))


def _likely_columns(sample: Array, value_count: int) -> int:
    """The width at which the columns differ most from each other. Its multiples do as well, so the least one wins."""
    widths = [width for width in _PLAUSIBLE_WIDTHS if value_count % width == 0]
    if len(widths) < 2 or len(sample) < _FEWEST_SAMPLED_ROWS * widths[-1]:
        if not widths or _USUAL_WIDTH in widths:
            return _USUAL_WIDTH
        return widths[0]

    finite = np.nan_to_num(sample)
    value_ranks = _ranks(finite)
    magnitude_ranks = _ranks(np.abs(finite))
    contrasts = {width: _contrast(value_ranks, width) + _contrast(magnitude_ranks, width) for width in widths}
    best = max(contrasts.values())
    return min(width for width in widths if contrasts[width] >= 0.9 * best)


def _ranks(values: Array) -> Array:
    """Each value's place in their order, from 0 to 1, so that no column counts more for its unit."""
    return np.searchsorted(np.sort(values), values) / len(values)


def _contrast(ranks: Array, width: int) -> float:
    """How much the columns' means differ. At a wrong width each column mixes all quantities, and they are alike."""
    row_count = len(ranks) // width
    table = ranks[: row_count * width].reshape(-1, width)
    return table.mean(axis=0).var()


def read_npy(path: Path) -> Cloud:
    """Read rows `[N, C]`, their transpose, an image of points `[H, W, C]`, or a record array."""
    stored = _map_npy(path)
    if stored.dtype.names:
        check_point_count(path, stored.size)
        numeric_names = [name for name in stored.dtype.names if stored.dtype[name].kind in NUMERIC_KINDS]
        return Cloud.from_fields({name: np.array(stored[name]).ravel() for name in numeric_names}, path)
    if stored.size == 0:
        return Cloud.from_columns(np.zeros((0, max(3, stored.shape[-1]))), path)

    rows = _as_rows(stored)
    if rows.ndim > 0:
        check_point_count(path, len(rows))
    return Cloud.from_columns(np.array(rows), path)


def _map_npy(path: Path) -> Array:
    """Mapped and not loaded, so that a header's claim alone allocates nothing."""
    try:
        with np.errstate(over="ignore"):
            return np.lib.format.open_memmap(path, "r")
    except NPY_ERRORS as error:
        problem = f"the file is cut off, or not an array of numbers ({error!s:.80})"
        raise DataError(problem, path=path, fix="write it again with numpy.save") from error


def _as_rows(values: Array) -> Array:
    """Flatten an image of points, and transpose a table that has a few very long rows."""
    if values.ndim == 3:
        values = values.reshape(-1, values.shape[-1])
    if values.ndim == 2 and len(values) in _PLAUSIBLE_WIDTHS and values.shape[1] > 4 * _PLAUSIBLE_WIDTHS[-1]:
        return values.T
    return values
