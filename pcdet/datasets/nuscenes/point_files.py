"""The files of lifted points that MSMDFusion's authors released, one for each of nuScenes' scans."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.io.documents import expecting
from pcdet.io.pickles import read_pickled_npy
from pcdet.structures import Camera
from pcdet.structures.cameras import LiftedPoints
from pcdet.structures.geometry import Array, transform_points

FOLDER = "FOREGROUND_MIXED_6NN_WITH_DEPTH"
CLASSES = 10
_LABEL_VALUES = CLASSES + 1  # and the score
_CHANNELS = ("CAM_FRONT_LEFT", "CAM_FRONT", "CAM_FRONT_RIGHT", "CAM_BACK_RIGHT", "CAM_BACK", "CAM_BACK_LEFT")


class Sweep(NamedTuple):
    """One of a frame's scans.

    Attributes:
        scan: Its file of points.
        lidar_from_scan: `[3, 4]` into the key scan's frame.
        lag: How long before the key scan it was taken, in seconds.
    """

    scan: Path
    lidar_from_scan: Array
    lag: float


def point_file(scan: Path) -> Path:
    """`samples/LIDAR_TOP/a.bin` has its points in `samples/<FOLDER>/a.bin.pkl.npy`."""
    return scan.parents[1] / FOLDER / f"{scan.name}.pkl.npy"


def with_released_points(cameras: Sequence[Camera], sweeps: Sequence[Sweep]) -> list[Camera]:
    """Give each camera the points of the key scan, which comes first, and of each earlier sweep that has a file.

    As in the release, a sweep's pixels are those of its own image, and are looked up in the key frame's.

    Raises:
        DataError: If the key scan's file is missing, or any is malformed.
    """
    distinct = {sweep.scan: sweep for sweep in reversed(sweeps)}  # a scene's first scan repeats
    key_scan, *earlier = sorted(distinct.values(), key=lambda sweep: sweep.lag)
    files = [_read(key_scan), *(_read(sweep) for sweep in earlier if point_file(sweep.scan).is_file())]

    result = []
    for camera in cameras:
        no_rows = np.zeros((0, 4 + 3 + _LABEL_VALUES + 1), np.float32)
        pixels, points = np.hsplit(np.concatenate([file.get(camera.name, no_rows) for file in files]), [4])
        result.append(camera.replace(lifted=LiftedPoints(points, pixels, camera.image_from_lidar)))
    return result


def _read(sweep: Sweep) -> dict[str, Array]:
    """Each camera's virtual points and then its real ones: the `pixels` of `LiftedPoints`, beside its `points`."""
    path = point_file(sweep.scan)
    content = read_pickled_npy(path)
    tables: dict[str, list[Array]] = {channel: [] for channel in _CHANNELS}
    with expecting("a point file of MSMDFusion", path, fix="download it again; MVP's own files lack the pixels"):
        for kind in ("virtual", "real"):
            arrays = zip(_CHANNELS, content[f"{kind}_pixel_indices"], content[f"{kind}_points"], strict=True)
            for channel, pixels, points in arrays:
                tables[channel].append(_table(np.asarray(pixels), np.asarray(points), kind == "real", sweep))
    return {channel: np.concatenate(parts) for channel, parts in tables.items()}


def _table(pixels: Array, points: Array, is_real: bool, sweep: Sweep) -> Array:
    count = len(points)
    table = np.zeros((count, 4 + 3 + _LABEL_VALUES + 1), np.float32)
    if count == 0:
        return table
    labels = points[:, 3:]
    if labels.size == 0:
        labels = pixels[:, 3:][:, -_LABEL_VALUES:]
    xyz = transform_points(sweep.lidar_from_scan, points[:, :3])
    table[:] = np.column_stack([pixels[:, :3], np.full(count, is_real), xyz, labels, np.full(count, sweep.lag)])
    return table[np.isfinite(table).all(1)]
