"""Even samples of frames and of points, for statistics that need not look at all of them."""

import numpy as np

from pcdet.structures.geometry import Array


def spread_over(count: int, limit: int) -> list[int]:
    """Up to `limit` indices below `count`, evenly spread from the first to the last."""
    positions = np.linspace(0, count - 1, min(count, limit))
    return np.unique(positions.round().astype(int)).tolist()


def thin(rows: Array, limit: int) -> Array:
    """Every n-th row, so that at most `limit` are left."""
    stride = 1 + len(rows) // limit
    return rows[::stride]
