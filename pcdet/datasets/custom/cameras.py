"""Finds the cameras that belong to a scan of the user's own.

SUSTechPOINTS keeps `camera/<name>/<frame>.jpg` and `calib/camera/<name>.json` beside the folder of scans, and a
calibration of one frame in `calib/camera/<name>/<frame>.json`. KITTI's layout has `image_2/` and `calib/<frame>.txt`.
"""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.console import log
from pcdet.datasets.custom.layout import list_folder
from pcdet.datasets.kitti.camera import read_camera
from pcdet.datasets.kitti.preparation import frame_file, image_folder
from pcdet.datasets.mounting import Mounting
from pcdet.errors import DataError
from pcdet.io.documents import expecting, read_json
from pcdet.io.images import find_image
from pcdet.io.scans import scan_name
from pcdet.structures import Camera
from pcdet.structures.geometry import Array

LAYOUT_FIX = "beside the folder of scans, put camera/<name>/<frame>.jpg and calib/camera/<name>.json (docs/cameras.md)"
_MAX_BYTES = 1 << 20
_ROTATION_TOLERANCE = 0.02


def cameras_beside(scan: Path) -> list[Camera]:
    """A scan's cameras, sorted by name, with matrices for its file's coordinates. No image is read.

    Raises:
        DataError: If a calibration is malformed, or a folder of images has none.
    """
    recording = scan.absolute().parents[1]
    frame = scan_name(scan)
    calibrations = recording / "calib" / "camera"
    if calibrations.is_dir():
        return [_sustech_camera(recording, name, frame) for name in _camera_names(recording)]

    kitti_file = frame_file(recording, "calib", frame)
    if not kitti_file.is_file():
        return []
    images = image_folder(recording)
    matrix = read_camera(kitti_file).image_from_lidar
    return [Camera(matrix, find_image(images, frame), images.name, calibration_file=kitti_file)]


def in_level_frame(camera: Camera, mounting: Mounting, origin: Array) -> Camera:
    """The camera for points that `SCANS` has scaled, levelled and moved by `origin: [3]`. Its depths are in metres."""
    level_from_stored = np.eye(4)
    level_from_stored[:3, :3] = mounting.scale * mounting.level_from_sensor
    level_from_stored[:3, 3] = -origin
    in_metres = camera.replace(image_from_lidar=mounting.scale * camera.image_from_lidar)
    return in_metres.moved(level_from_stored)


def _camera_names(recording: Path) -> list[str]:
    """Those with a folder of images. Without any such folder, the calibrated ones, whose images are then missed."""
    if (recording / "camera").is_dir():
        return [folder.name for folder in list_folder(recording / "camera", only_folders=True)]
    return [file.stem for file in list_folder(recording / "calib" / "camera") if file.suffix == ".json"]


def _sustech_camera(recording: Path, name: str, frame: str) -> Camera:
    folder = recording / "calib" / "camera"
    files = [file for file in (folder / f"{name}.json", folder / name / f"{frame}.json") if file.is_file()]
    if not files:
        raise DataError(f"the camera {name} has no calibration", path=folder / f"{name}.json", fix=LAYOUT_FIX)
    matrices: dict[str, Array] = {}
    for file in files:
        matrices |= _read_calibration(file, file.stat().st_mtime_ns)
    with expecting("a camera's calibration", files[-1]):
        matrix = matrices["intrinsic"] @ matrices["extrinsic"][:3]
    return Camera(matrix, find_image(recording / "camera" / name, frame), name, calibration_file=files[-1])


@lru_cache(maxsize=256)
def _read_calibration(path: Path, modified: int) -> dict[str, Array]:
    """The file's `intrinsic` and `extrinsic`, as far as it has them. `modified` keeps the cache fresh."""
    content = read_json(path, _MAX_BYTES)
    matrices = {}
    with expecting("a camera's calibration", path, fix="give both matrices row by row, as docs/cameras.md describes"):
        if "intrinsic" in content:
            matrices["intrinsic"] = _intrinsics(content["intrinsic"])
        if extrinsic := content.get("extrinsic") or content.get("lidar_to_camera"):
            matrices["extrinsic"] = _rigid_motion(extrinsic)
        elif "camera_to_lidar" in content:
            matrices["extrinsic"] = np.linalg.inv(_rigid_motion(content["camera_to_lidar"]))
    for key, values in content.items():
        if key.lower().startswith("dist") and isinstance(values, list) and any(values):
            log.warning(f"{path}: `{key}` is not applied, so the images must have been undistorted")
    return matrices


def _intrinsics(values: Any) -> Array:
    matrix = _numbers(values, "the intrinsics", counts=(9,)).reshape(3, 3)
    if not np.allclose(matrix[2], [0, 0, 1]) or not matrix.diagonal().all():
        raise ValueError("the intrinsics need focal lengths, and must end in 0, 0, 1")
    return matrix


def _rigid_motion(values: Any) -> Array:
    given = _numbers(values, "the extrinsics", counts=(12, 16)).reshape(-1, 4)
    matrix = np.eye(4)
    matrix[: len(given)] = given
    rotation = matrix[:3, :3]
    is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=_ROTATION_TOLERANCE)
    if not is_rotation or not np.allclose(matrix[3], [0, 0, 0, 1]):
        raise ValueError("the extrinsics must be a rotation and a shift, and end in 0, 0, 0, 1")
    return matrix


def _numbers(values: Any, what: str, counts: tuple[int, ...]) -> Array:
    numbers = np.array(values, float).ravel()
    if len(numbers) not in counts or not (np.abs(numbers) < 1e12).all():
        raise ValueError(f"{what} must be {counts[-1]} finite numbers")
    return numbers
