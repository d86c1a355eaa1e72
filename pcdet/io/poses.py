"""Files of poses, with a line for each scan, as odometry and SLAM programs write them."""

import itertools
import math
import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.config.text import read_text
from pcdet.errors import DataError
from pcdet.io.rows import MAX_BYTES, Row, split_rows
from pcdet.structures.geometry import Array, rotation_matrices

_W_FIRST = re.compile(r"q\w{0,12}?w\W.{0,20}q\w{0,12}?x", re.IGNORECASE)
_FIX = "write 12 or 16 numbers of a matrix, row by row, perhaps after the time; or: time x y z qx qy qz qw"
_ROUNDING = 1e-2  # by which a rotation may be off
_LATEST_SECONDS = 9e9


class Poses(NamedTuple):
    """Those of F scans.

    Attributes:
        matrices: `[F, 4, 4]` from each scan's frame to the world.
        times: int64 `[F]` in nanoseconds, if the file has them.
    """

    matrices: Array
    times: Array | None


def read_poses(path: Path) -> Poses:
    """Read KITTI's form, which is a matrix on each line, or TUM's. A time is in seconds, and comes first.

    Raises:
        DataError: If a line is neither, or the times do not rise.
    """
    text = read_text(path, DataError, MAX_BYTES)
    if _W_FIRST.search(text):  # in a header, which may be a comment
        raise DataError(
            "the columns are not x y z qx qy qz qw", path=path, fix="put them in that order, after the time"
        )
    rows = list(itertools.dropwhile(lambda row: not row.is_numeric(0), split_rows(text, path)))
    if not rows:
        raise DataError("the file has no poses", path=path, fix=_FIX)

    width = len(rows[0].fields)
    for row in rows:
        if len(row.fields) != width or width not in (8, 12, 13, 16, 17):
            raise row.error(f"the line has {len(row.fields)} fields", _FIX)
    has_times = width in (8, 13, 17)
    matrices = np.array([_matrix(row, row.numbers()[has_times:]) for row in rows])
    if not has_times:
        return Poses(matrices, None)

    times = np.array([_nanoseconds(row) for row in rows], np.int64)
    if (np.diff(times) <= 0).any():
        row = rows[1 + int(np.argmax(np.diff(times) <= 0))]
        raise row.error("the time is not later than the one before", "put the lines in the order of the scans")
    return Poses(matrices, times)


def _matrix(row: Row, values: list[float]) -> Array:
    matrix = np.eye(4)
    if len(values) == 7:
        x, y, z, w = values[3:]
        if not abs(math.hypot(x, y, z, w) - 1) < _ROUNDING:
            raise row.error("the last four numbers are no unit quaternion", _FIX)
        matrix[:3, :3] = rotation_matrices(np.array([[w, x, y, z]]))[0]
        matrix[:3, 3] = values[:3]
        return matrix
    matrix.flat[: len(values)] = values
    rotation = matrix[:3, :3].clip(-2, 2)
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=_ROUNDING) or matrix[3].tolist() != [0, 0, 0, 1]:
        raise row.error("the matrix is not a rotation beside a translation", _FIX)
    return matrix


def _nanoseconds(row: Row) -> int:
    """A float would round a time since 1970 to a quarter of a microsecond."""
    if abs(float(row.fields[0])) > _LATEST_SECONDS:
        raise row.error(f"the time {row.fields[0]:.40} is too large to be in seconds", "convert the times to seconds")
    return int(Decimal(row.fields[0]).scaleb(9))
