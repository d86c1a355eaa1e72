"""The infos: everything about the samples except their scans, packed into a few arrays."""

from dataclasses import dataclass
from pathlib import Path

from pcdet.datasets.cache.store import read_arrays
from pcdet.structures.geometry import Array


@dataclass(frozen=True)
class Infos:
    """F samples with N boxes in all. A sample has S scans: its key scan, then the earlier sweeps, newest first.

    Each field is stored as a file of its name.

    Attributes:
        tokens: `[F]` the samples' ids.
        scans: `[F, S]` paths relative to the version's folder, as bytes in UTF-8.
        lidar_from_scan: `[F, S, 3, 4]` from each scan's frame to that of its key scan.
        lags: `[F, S]` how long before its key scan each scan was taken, in seconds.
        global_from_lidar: `[F, 4, 4]` the key scan's pose.
        labelled: bool `[F]`.
        box_starts: `[F + 1]` each sample's first row in `boxes`, `names` and `lidar_points`.
        boxes: float32 `[N, 9]` in the key scan's frame. An unknown velocity is NaN.
        names: `[N]` class names.
        lidar_points: `[N]` the number of points in each box, or -1 if that is unknown.
    """

    tokens: Array
    scans: Array
    lidar_from_scan: Array
    lags: Array
    global_from_lidar: Array
    labelled: Array
    box_starts: Array
    boxes: Array
    names: Array
    lidar_points: Array

    @classmethod
    def read(cls, folder: Path) -> "Infos":
        """Open the arrays in a prepared folder."""
        return cls(**read_arrays(folder, cls))
