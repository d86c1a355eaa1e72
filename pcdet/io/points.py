"""Scans that are bare rows of floats, as in KITTI and nuScenes."""

from pathlib import Path

import numpy as np

from pcdet.errors import DataError
from pcdet.structures.geometry import Array

MAX_POINTS = 100_000_000  # in a scan of any format
_FLOAT32 = np.dtype("<f4")


def check_point_count(path: Path, count: int) -> None:
    """Refuse a scan with more points than the limit."""
    if count > MAX_POINTS:
        raise DataError(f"the scan has {count:,} points, and the limit is {MAX_POINTS:,}", path=path, fix="tile it")


def check_scan(path: Path, columns: int, dtype: np.dtype = _FLOAT32) -> None:
    """Raise unless `path` could hold rows of `columns` values. It reads no content."""
    if not path.is_file():
        raise DataError("the scan is missing", path=path, fix="restore it, or take the frame out of the split list")
    size = path.stat().st_size
    stride = dtype.itemsize * columns
    if size % stride:
        raise DataError(
            f"the scan is cut off or has other columns: {size:,} bytes is not a whole number of {stride}-byte points",
            path=path,
            fix=f"copy or download it again; it should hold {columns} {dtype} values for each point",
        )
    check_point_count(path, size // stride)


def read_scan(path: Path, columns: int, dtype: np.dtype = _FLOAT32) -> Array:
    """Read a `.bin` file as `[N, columns]`, or raise a `DataError`."""
    check_scan(path, columns, dtype)
    return read_whole_points(path, columns, dtype)


def read_whole_points(path: Path, columns: int, dtype: np.dtype = _FLOAT32) -> Array:
    """Like `read_scan`, but a last point that is cut off is left out."""
    try:
        count = path.stat().st_size // (columns * dtype.itemsize)
        check_point_count(path, count)
        return np.fromfile(path, dtype, count * columns).reshape(-1, columns)
    except OSError as error:
        raise DataError(f"cannot read the scan ({error.strerror})", path=path, fix="restore the file") from error
