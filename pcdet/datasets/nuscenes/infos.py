"""The infos: everything about the samples except their scans, packed into a few arrays."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.datasets.cache.store import prepared, read_arrays, write_arrays
from pcdet.io.documents import expecting, uncollected
from pcdet.io.pickles import read_pickle
from pcdet.structures.geometry import Array


@dataclass(frozen=True)
class Infos:
    """F samples of S scans each: the key scan, then the earlier ones, newest first."""

    tokens: Array  # [F] str
    scans: Array  # [F, S] bytes: paths in UTF-8, relative to the version's folder
    lidar_from_scan: Array  # [F, S, 3, 4]: into the key scan's frame
    lags: Array  # [F, S] seconds
    global_from_lidar: Array  # [F, 4, 4]
    labelled: Array  # [F] bool
    box_starts: Array  # [F + 1]: rows of the next three
    boxes: Array  # [N, 9] float32 in the key scan's frame. An unknown velocity is NaN
    names: Array  # [N] str
    lidar_points: Array  # [N] int, or -1 if unknown

    @classmethod
    def read(cls, folder: Path) -> "Infos":
        return cls(**read_arrays(folder, cls))


def read_openpcdet_infos(paths: list[Path], root: Path) -> Infos:
    """Converted once, because unpickling takes seconds, and its objects would fill each worker's memory."""

    def convert(target: Path) -> None:
        fix = "restore it, or move it away so that pcdet reads the tables"
        with expecting("a nuScenes info file of OpenPCDet", paths[0], fix), uncollected():
            write_arrays(target, **vars(_packed([info for path in paths for info in read_pickle(path)])))

    return Infos.read(prepared(root, paths[0].stem, [path.name for path in paths], paths, convert))


def _packed(infos: list[dict[str, Any]]) -> Infos:
    if not infos:
        raise ValueError("it has no samples")
    unmoved = np.eye(4)
    scans: list[list[Any]] = [[{**info, "transform_matrix": None, "time_lag": 0}, *info["sweeps"]] for info in infos]
    moves = [
        [unmoved if scan["transform_matrix"] is None else scan["transform_matrix"] for scan in own] for own in scans
    ]

    def per_box(key: str, empty: Array) -> Array:
        return np.concatenate([empty, *(info[key] for info in infos if len(info.get("gt_boxes", ())))])

    packed = Infos(
        tokens=np.array([info["token"] for info in infos], str),
        scans=np.array([[scan["lidar_path"].replace("\\", "/").encode() for scan in own] for own in scans]),
        lidar_from_scan=np.array(moves, float)[:, :, :3],
        lags=np.array([[scan["time_lag"] for scan in own] for own in scans], float),
        global_from_lidar=np.linalg.inv([info["ref_from_car"] @ info["car_from_global"] for info in infos]),
        labelled=np.array(["gt_boxes" in info for info in infos]),
        box_starts=np.cumsum([0, *(len(info.get("gt_boxes", ())) for info in infos)]),
        boxes=per_box("gt_boxes", np.zeros((0, 9))).astype(np.float32),
        names=per_box("gt_names", np.zeros(0, str)).astype(str),
        lidar_points=per_box("num_lidar_pts", np.zeros(0, int)),
    )
    if not len(packed.boxes) == len(packed.names) == len(packed.lidar_points):
        raise ValueError("its boxes, names and point counts differ in number")
    return packed
