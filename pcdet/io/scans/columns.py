"""Scans that are only a binary table of numbers: `.bin` and `.npy`."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.errors import DataError
from pcdet.io.npy import NPY_ERRORS
from pcdet.io.points import check_point_count, read_scan
from pcdet.io.scans.cloud import NUMERIC_KINDS
from pcdet.structures.geometry import Array

_PLAUSIBLE_WIDTHS = range(3, 17)  # values for each point
_USUAL_WIDTH = 4  # KITTI's: x, y, z, intensity
_STRETCHES = 128  # that are sampled
_STRETCH_BYTES = 1024
_CLEARLY_WORSE = 0.5  # of the best width's contrast
_FEWEST_SAMPLED_ROWS = 8


def read_bin(path: Path, columns: int | None) -> Array:
    """Read bare floats as `[N, columns]`. The file says neither their type nor their columns, so they are examined."""
    sample = _Sample.of(path)
    return read_scan(path, columns or sample.likely_columns(), sample.dtype)


def contradicts_columns(path: Path, columns: int) -> bool:
    """Whether a `.bin` file's size or its values show that it has another number of columns."""
    try:
        sample = _Sample.of(path)
    except OSError:  # reading it says why
        return False
    if sample.value_count % columns:
        return True
    contrasts = sample.contrasts()
    return contrasts.get(columns, math.inf) < _CLEARLY_WORSE * max(contrasts.values(), default=0)


class _Sample(NamedTuple):
    """Stretches from all over a file, since a scan may begin with many missing returns.

    Attributes:
        values: Their values, less the NaNs and the runs of zeros that sensors write for missing returns.
        places: Where each is among all the file's values.
        value_count: How many values the file has.
    """

    values: Array
    places: Array
    value_count: int

    @classmethod
    def of(cls, path: Path) -> "_Sample":
        size = path.stat().st_size
        step = max(_STRETCH_BYTES, size // _STRETCHES // 8 * 8)
        offsets = range(0, size, step)
        with path.open("rb") as file:
            stretches = []
            for offset in offsets:
                file.seek(offset)
                stretches.append(file.read(_STRETCH_BYTES))
        values = _as_likely_floats(b"".join(stretches))
        starts = np.array(offsets, np.int64) // values.itemsize
        places = (starts[:, None] + np.arange(_STRETCH_BYTES // values.itemsize)).ravel()[: len(values)]
        is_informative = np.isfinite(values) & _is_near_a_measurement(values)
        return cls(values[is_informative], places[is_informative], size // values.itemsize)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def widths(self) -> list[int]:
        """Those that the file's size allows."""
        return [width for width in _PLAUSIBLE_WIDTHS if self.value_count % width == 0]

    def likely_columns(self) -> int:
        """The width at which the columns differ most from each other. Its multiples do as well, so the least wins."""
        contrasts = self.contrasts()
        if contrasts:
            best = max(contrasts.values())
            return min(width for width, contrast in contrasts.items() if contrast >= 0.9 * best)
        if not self.widths or _USUAL_WIDTH in self.widths:
            return _USUAL_WIDTH
        return self.widths[0]

    def contrasts(self) -> dict[int, float]:
        """For each width, how much its columns differ. It is empty if there is no choice, or too little to judge by."""
        widths = self.widths
        if len(widths) < 2 or len(self.values) < _FEWEST_SAMPLED_ROWS * widths[-1]:
            return {}
        rankings = (_ranks(self.values), _ranks(np.abs(self.values)))
        return {width: sum(_contrast(ranks, self.places % width) for ranks in rankings) for width in widths}


def _is_near_a_measurement(values: Array) -> Array:
    """False within long runs of zeros, which are missing returns. A column of zeros says much about the width."""
    with np.errstate(invalid="ignore"):
        is_measured = np.isfinite(values) & (values != 0)
    window = np.ones(_PLAUSIBLE_WIDTHS[-1] + 1)
    if len(values) < len(window):
        return np.ones(len(values), bool)
    return np.convolve(is_measured, window, "same") > 0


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
        measured = int(np.sum(magnitudes > 0))  # missing returns say nothing
    return float(np.sum(is_huge | is_tiny) / max(1, measured))


def _ranks(values: Array) -> Array:
    """Each value's place in their order, from 0 to 1, so that no column counts more for its unit."""
    return np.searchsorted(np.sort(values), values) / len(values)


def _contrast(ranks: Array, columns: Array) -> float:
    """How much the columns' means differ. At a wrong width each column mixes all quantities, and they are alike."""
    counts = np.bincount(columns)
    means = np.bincount(columns, ranks) / np.maximum(counts, 1)
    return float(np.average((means - ranks.mean()) ** 2, weights=counts))


def read_npy(path: Path) -> dict[str, Array] | Array:
    """Read rows `[N, C]`, their transpose, an image of points `[H, W, C]`, or a record array."""
    stored = _map_npy(path)
    if stored.dtype.names:
        check_point_count(path, stored.size)
        numeric_names = [name for name in stored.dtype.names if stored.dtype[name].kind in NUMERIC_KINDS]
        return {name: np.array(stored[name]).ravel() for name in numeric_names}
    if stored.size == 0:
        return np.zeros((0, max(3, stored.shape[-1])))

    rows = _as_rows(stored)
    if rows.ndim > 0:
        check_point_count(path, len(rows))
    return np.array(rows)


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
