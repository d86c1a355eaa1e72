"""Point-cloud files."""

from pathlib import Path

import numpy as np

from pcdet.errors import DataError
from pcdet.geometry import Array


def check_scan(path: Path, columns: int) -> None:
    """Raise unless `path` could hold rows of `columns` float32 values. It reads no content."""
    if not path.is_file():
        raise DataError("the scan is missing", path=path, fix="restore it, or take the frame out of the split list")
    size, row = path.stat().st_size, 4 * columns
    if size % row:
        raise DataError(
            f"the scan is cut off or has other columns: {size:,} bytes is not a whole number of {row}-byte points",
            path=path,
            fix=f"copy or download it again; it should hold {columns} float32 values for each point",
        )


def read_scan(path: Path, columns: int) -> Array:
    """A `.bin` file -> float32 `[N, columns]`."""
    check_scan(path, columns)
    try:
        return np.fromfile(path, "<f4").reshape(-1, columns)
    except OSError as error:
        raise DataError(f"cannot read the scan ({error.strerror})", path=path, fix="restore the file") from error
