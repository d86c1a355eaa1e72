"""The cameras of nuScenes' and Lyft's samples, from the tables or from OpenPCDet's info files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcdet.datasets.cache.store import prepared, read_arrays, write_arrays
from pcdet.datasets.nuscenes.tables import TableReader, rigid_motions
from pcdet.errors import DataError
from pcdet.io.documents import expecting, uncollected
from pcdet.io.pickles import read_pickle
from pcdet.structures import Camera
from pcdet.structures.geometry import Array

CHANNELS = ("CAM_FRONT", "CAM_FRONT_RIGHT", "CAM_FRONT_LEFT", "CAM_BACK", "CAM_BACK_LEFT", "CAM_BACK_RIGHT")
_TABLES = ("sensor", "calibrated_sensor", "sample_data", "ego_pose")
_LIDAR = "LIDAR_TOP"


class _View(NamedTuple):
    file: str
    image_from_lidar: Array


_Views = dict[str, dict[str, _View]]  # by the sample's token, and then by the channel


@dataclass(frozen=True)
class CameraInfos:
    """The N cameras of F samples. Each field is stored as a file of its name.

    Attributes:
        tokens: `[F]` the samples' ids, sorted.
        channels: `[N]` the cameras' names.
        files: `[F, N]` paths relative to the version's folder, as bytes in UTF-8. That of a missing camera is empty.
        image_from_lidar: `[F, N, 3, 4]` from the key scan to the pixels.
    """

    tokens: Array
    channels: Array
    files: Array
    image_from_lidar: Array

    def of_sample(self, token: str, folder: Path) -> list[Camera]:
        """A sample's cameras, with their images in `folder`. One that the sample lacks has no image."""
        row = self.tokens.searchsorted(token)
        cameras = []
        for channel, file, matrix in zip(self.channels, self.files[row], self.image_from_lidar[row], strict=True):
            image = None
            if file:
                image = folder / file.decode()
            cameras.append(Camera(np.array(matrix), image, str(channel)))
        return cameras


def cameras_in_tables(tables: Path) -> CameraInfos:
    """Open the cameras of a folder of tables. They are prepared if need be."""
    files = [tables / f"{name}.json" for name in _TABLES]
    return _prepared(tables.parent, f"{tables.name}_cameras", files, lambda: _views_in_tables(tables))


def cameras_in_openpcdet_infos(paths: list[Path], root: Path) -> CameraInfos:
    """Open the cameras of OpenPCDet's info files, in the version's folder `root`."""
    return _prepared(root, f"{paths[0].stem}_cameras", paths, lambda: _views_in_infos(paths))


def _prepared(root: Path, name: str, files: list[Path], read: Callable[[], _Views]) -> CameraInfos:
    def make(target: Path) -> None:
        views = read()
        if not any(views.values()):
            fix = "remove INFO_PATH if it is set, so that pcdet reads the tables; otherwise remove CAMERA_CONFIG"
            raise DataError("the config has a CAMERA_CONFIG, but no sample has a camera", path=files[0], fix=fix)
        write_arrays(target, **vars(_pack(views)))

    folder = prepared(root, name, [file.name for file in files], files, make)
    return CameraInfos(**read_arrays(folder, CameraInfos))


def _pack(views: _Views) -> CameraInfos:
    found = {channel for sample in views.values() for channel in sample}
    channels = [channel for channel in CHANNELS if channel in found] + sorted(found - set(CHANNELS))
    tokens = sorted(views)
    absent = _View("", np.zeros((3, 4)))
    table = [[views[token].get(channel, absent) for channel in channels] for token in tokens]
    return CameraInfos(
        tokens=np.array(tokens, str),
        channels=np.array(channels, str),
        files=np.array([[view.file.replace("\\", "/").encode() for view in row] for row in table]),
        image_from_lidar=np.array([[view.image_from_lidar for view in row] for row in table]),
    )


def _views_in_tables(folder: Path) -> _Views:
    """The car moves between the scan and each exposure, so every camera goes through an ego pose of its own."""
    tables = TableReader(folder)
    sensors = tables.read("sensor", lambda row: row["channel"] == _LIDAR or row["channel"].startswith("CAM"))
    mounts = tables.read("calibrated_sensor", lambda row: row["sensor_token"] in sensors)
    readings = tables.read("sample_data", lambda row: row["is_key_frame"] and row["calibrated_sensor_token"] in mounts)
    with tables.expecting_whole_tables():
        rows = list(readings.values())
        pose_tokens = {row["ego_pose_token"] for row in rows}
        poses = tables.read("ego_pose", lambda row: row["token"] in pose_tokens)
        row_mounts = [mounts[row["calibrated_sensor_token"]] for row in rows]
        channels = [sensors[mount["sensor_token"]]["channel"] for mount in row_mounts]
        global_from_ego = rigid_motions([poses[row["ego_pose_token"]] for row in rows])
        global_from_sensor = global_from_ego @ rigid_motions(row_mounts)
        sensor_from_global = np.linalg.inv(global_from_sensor)

        scan_numbers = {row["sample_token"]: number for number, row in enumerate(rows) if channels[number] == _LIDAR}
        views: _Views = {token: {} for token in scan_numbers}
        for number, row in enumerate(rows):
            token = row["sample_token"]
            if channels[number] != _LIDAR and token in views:
                camera_from_lidar = sensor_from_global[number] @ global_from_sensor[scan_numbers[token]]
                intrinsics = np.array(row_mounts[number]["camera_intrinsic"], float).reshape(3, 3)
                views[token][channels[number]] = _View(row["filename"], intrinsics @ camera_from_lidar[:3])
    return views


def _views_in_infos(paths: list[Path]) -> _Views:
    views: _Views = {}
    for path in paths:
        with expecting("a nuScenes info file of OpenPCDet", path), uncollected():
            for sample in read_pickle(path):
                views[sample["token"]] = {name: _view(record) for name, record in sample.get("cams", {}).items()}
    return views


def _view(record: Mapping[str, Any]) -> _View:
    lidar_from_camera = np.eye(4)
    lidar_from_camera[:3, :3] = record["sensor2lidar_rotation"]
    lidar_from_camera[:3, 3] = record["sensor2lidar_translation"]
    intrinsics = np.array(record["camera_intrinsics"], float).reshape(3, 3)
    return _View(str(record["data_path"]), intrinsics @ np.linalg.inv(lidar_from_camera)[:3])
