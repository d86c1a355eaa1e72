"""Writes a scan in the plain form of PCD that labelling tools open."""

from pathlib import Path

import numpy as np

from pcdet.io.atomic import write_bytes
from pcdet.io.scans.cloud import LARGEST_IN_FLOAT32, Cloud


def write_pcd(path: Path, cloud: Cloud) -> None:
    """Write x, y, z and any intensity as binary float32, or as float64 for coordinates of a map."""
    columns = dict(zip("xyz", cloud.xyz.T, strict=True))
    if "intensity" in cloud.fields:
        columns["intensity"] = cloud.fields["intensity"]
    size = 4
    if cloud.xyz.dtype == np.float64 and np.abs(cloud.xyz).max(initial=0) > LARGEST_IN_FLOAT32:
        size = 8

    header = [
        "VERSION 0.7",
        f"FIELDS {' '.join(columns)}",
        "SIZE" + f" {size}" * len(columns),
        "TYPE" + " F" * len(columns),
        "COUNT" + " 1" * len(columns),
        f"WIDTH {len(cloud)}",
        "HEIGHT 1",
        "VIEWPOINT 0 0 0 1 0 0 0",
        f"POINTS {len(cloud)}",
        "DATA binary\n",
    ]
    table = np.column_stack(list(columns.values())).astype(f"<f{size}")
    write_bytes(path, "\n".join(header).encode() + table.tobytes())
