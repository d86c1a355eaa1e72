"""Reads the `nuscenes_infos_*.pkl` and `lyft_infos_*.pkl` files that OpenPCDet prepared."""

from pathlib import Path
from typing import Any

import numpy as np

from pcdet.datasets.cache.store import prepared, write_arrays
from pcdet.datasets.nuscenes.infos import Infos
from pcdet.io.documents import expecting, uncollected
from pcdet.io.pickles import read_pickle
from pcdet.structures.geometry import Array

_Record = dict[str, Any]  # a sample or a sweep, as OpenPCDet stores it
_NO_MOTION = np.eye(4)


def read_openpcdet_infos(paths: list[Path], root: Path) -> Infos:
    """Open info files as one.

    They are converted once, because unpickling takes seconds, and its objects would fill each worker's memory.

    Args:
        paths: One or more pickles.
        root: The version's folder.

    Raises:
        DataError: If a file holds something else.
    """

    def convert(target: Path) -> None:
        fix = "restore it, or move it away so that pcdet reads the tables"
        with expecting("a nuScenes info file of OpenPCDet", paths[0], fix), uncollected():
            samples = [sample for path in paths for sample in read_pickle(path)]
            write_arrays(target, **vars(_pack(samples)))

    recipe = [path.name for path in paths]
    return Infos.read(prepared(root, paths[0].stem, recipe, paths, convert))


def _pack(samples: list[_Record]) -> Infos:
    if not samples:
        raise ValueError("it has no samples")
    files = []
    motions = []
    lags = []
    for sample in samples:
        key_scan: _Record = {"lidar_path": sample["lidar_path"], "transform_matrix": None, "time_lag": 0}
        scans = [key_scan, *sample["sweeps"]]
        files.append([scan["lidar_path"].replace("\\", "/").encode() for scan in scans])
        motions.append([_motion(scan) for scan in scans])
        lags.append([scan["time_lag"] for scan in scans])

    lidar_from_global = [sample["ref_from_car"] @ sample["car_from_global"] for sample in samples]
    box_counts = [len(sample.get("gt_boxes", ())) for sample in samples]
    with_boxes = [sample for sample, count in zip(samples, box_counts, strict=True) if count > 0]
    infos = Infos(
        tokens=np.array([sample["token"] for sample in samples], str),
        scans=np.array(files),
        lidar_from_scan=np.array(motions, float)[:, :, :3],
        lags=np.array(lags, float),
        global_from_lidar=np.linalg.inv(lidar_from_global),
        labelled=np.array(["gt_boxes" in sample for sample in samples]),
        box_starts=np.cumsum([0, *box_counts]),
        boxes=_join(with_boxes, "gt_boxes", empty=np.zeros((0, 9))).astype(np.float32),
        names=_join(with_boxes, "gt_names", empty=np.zeros(0, str)).astype(str),
        lidar_points=_join(with_boxes, "num_lidar_pts", empty=np.zeros(0, int)),
    )
    if not len(infos.boxes) == len(infos.names) == len(infos.lidar_points):
        raise ValueError("its boxes, names and point counts differ in number")
    return infos


def _motion(scan: _Record) -> Array:
    """`[4, 4]` into the key scan's frame. A sweep that repeats the key scan has no matrix."""
    if scan["transform_matrix"] is None:
        return _NO_MOTION
    return scan["transform_matrix"]


def _join(samples: list[_Record], key: str, empty: Array) -> Array:
    return np.concatenate([empty, *(sample[key] for sample in samples)])
