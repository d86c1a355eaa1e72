"""Reads the `kitti_infos_*.pkl` files that OpenPCDet prepared, and tells whether they still match the data."""

from pathlib import Path
from typing import Any

import numpy as np

from pcdet.datasets.kitti.camera import KittiCamera, camera_from_lidar, read_camera
from pcdet.datasets.kitti.infos import Frame
from pcdet.datasets.kitti.preparation import frame_file, optional_plane
from pcdet.datasets.kitti.splits import is_plain_name, list_path, read_frame_list
from pcdet.errors import DataError
from pcdet.io.kitti_labels import FIELDS, KittiObjects, kitti_spelling, read_objects
from pcdet.io.pickles import read_pickle

_FIX = "restore it, or move it away so that pcdet prepares its own"


def read_frames(path: Path, folder: Path) -> list[Frame]:
    """Read an info file.

    Args:
        path: The pickle, which is a list with a dict for each frame.
        folder: The `training` or `testing` folder that holds the scans.

    Raises:
        DataError: If the file holds something else, or no frames.
    """
    content = read_pickle(path)
    try:
        frames = [_as_frame(info, folder) for info in content]
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"this is not a KITTI info file of OpenPCDet ({error!r})", path=path, fix=_FIX) from error
    if not frames:
        raise DataError("the info file has no frames", path=path, fix=_FIX)
    return frames


def _as_frame(info: dict[str, Any], folder: Path) -> Frame:
    frame_id = str(info["point_cloud"]["lidar_idx"])
    if not is_plain_name(frame_id):
        raise ValueError(f"{frame_id} is not the name of a frame")
    camera = _as_camera(info)
    objects = None
    boxes = np.zeros((0, 7), np.float32)
    if "annos" in info:
        fields = {field: info["annos"][field] for field in FIELDS}
        fields["name"] = [kitti_spelling(name) for name in fields["name"]]
        objects = KittiObjects.from_fields(**fields)
        boxes = np.array(info["annos"]["gt_boxes_lidar"], np.float32).reshape(-1, 7)
    frame = Frame(frame_id, folder.name, camera, objects, boxes, optional_plane(folder, frame_id))
    if len(frame.boxed_objects) != len(boxes):
        raise ValueError(f"frame {frame_id} has {len(frame.boxed_objects)} objects, but {len(boxes)} boxes")
    return frame


def _as_camera(info: dict[str, Any]) -> KittiCamera:
    calibration = info["calib"]
    transform = camera_from_lidar(calibration["R0_rect"], calibration["Tr_velo_to_cam"]).astype(np.float64)
    projection = np.reshape(calibration["P2"][:3], (3, 4))
    width_and_height = np.array(info["image"]["image_shape"])[[1, 0]]
    return KittiCamera(transform, projection, width_and_height)


def outdated_by(path: Path, frames: list[Frame], root: Path, split: str) -> Path | None:
    """Find a split list, label or calibration that was changed after the info file was written.

    Copying changes times too, so a newer file counts only if its content differs. The calibration of a turned camera
    counts whenever the stored headings ignore it, as OpenPCDet's do.

    Args:
        path: The info file.
        frames: What `read_frames` gave for it.
        root: The data set's folder.
        split: The name of the file's split.

    Returns:
        The first such file, or None if the info file is current.
    """
    written = path.stat().st_mtime_ns
    folder = root / frames[0].subset

    def is_newer(file: Path) -> bool:
        return file.exists() and file.stat().st_mtime_ns > written

    list_file = list_path(root, split)
    frame_ids = [frame.frame_id for frame in frames]
    if is_newer(list_file) and read_frame_list(list_file, folder / "velodyne") != frame_ids:
        return list_file
    for frame in frames:
        label_file = frame_file(folder, "label_2", frame.frame_id)
        if frame.objects is not None and is_newer(label_file) and not _has_objects(label_file, frame.objects):
            return label_file
        calibration_file = frame_file(folder, "calib", frame.frame_id)
        if is_newer(calibration_file) and not _has_camera(calibration_file, frame.camera):
            return calibration_file
        if _ignores_the_cameras_turn(frame):
            return calibration_file
    return None


def _ignores_the_cameras_turn(frame: Frame) -> bool:
    if len(frame.boxes) == 0 or not frame.camera.is_turned:
        return False
    return np.allclose(frame.boxes[:, 6], -np.pi / 2 - frame.boxed_objects.rotation_y, atol=1e-4)


def _has_objects(label_file: Path, stored: KittiObjects) -> bool:
    current = read_objects(label_file)
    return current.names.tolist() == stored.names.tolist() and np.allclose(current.values, stored.values, atol=1e-4)


def _has_camera(calibration_file: Path, stored: KittiCamera) -> bool:
    current = read_camera(calibration_file)
    same_motion = np.allclose(current.camera_from_lidar, stored.camera_from_lidar, atol=1e-5)
    same_projection = np.allclose(current.image_from_camera, stored.image_from_camera, atol=1e-5)
    return same_motion and same_projection
