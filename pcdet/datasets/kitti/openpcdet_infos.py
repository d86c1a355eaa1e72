"""The info files that OpenPCDet prepared."""

from pathlib import Path
from typing import Any

import numpy as np

from pcdet.datasets.kitti.camera import Camera, camera_from_lidar, read_camera
from pcdet.datasets.kitti.infos import Frame
from pcdet.datasets.kitti.preparation import frame_file, optional_plane
from pcdet.datasets.kitti.splits import is_plain_name, list_path, read_frame_list
from pcdet.errors import DataError
from pcdet.io.kitti_labels import FIELDS, KittiObjects, kitti_spelling, read_objects
from pcdet.io.pickles import read_pickle


def read_frames(path: Path, folder: Path) -> list[Frame]:
    """`folder` is the `training` or `testing` that holds the scans."""
    content, fix = read_pickle(path), "restore it, or move it away so that pcdet prepares its own"
    try:
        frames = [_frame(info, folder) for info in content]
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"this is not a KITTI info file of OpenPCDet ({error!r})", path=path, fix=fix) from error
    if not frames:
        raise DataError("the info file has no frames", path=path, fix=fix)
    return frames


def _frame(info: dict[str, Any], folder: Path) -> Frame:
    frame_id, calib = str(info["point_cloud"]["lidar_idx"]), info["calib"]
    if not is_plain_name(frame_id):
        raise ValueError(f"{frame_id} is not the name of a frame")
    transform = camera_from_lidar(calib["R0_rect"], calib["Tr_velo_to_cam"]).astype(np.float64)
    camera = Camera(transform, np.reshape(calib["P2"][:3], (3, 4)), np.array(info["image"]["image_shape"])[[1, 0]])
    objects, boxes = None, np.zeros((0, 7), np.float32)
    if "annos" in info:
        fields = {field: info["annos"][field] for field in FIELDS}
        fields["name"] = [kitti_spelling(name) for name in fields["name"]]
        objects = KittiObjects.from_fields(**fields)
        boxes = np.array(info["annos"]["gt_boxes_lidar"], np.float32).reshape(-1, 7)
    frame = Frame(frame_id, folder.name, camera, objects, boxes, optional_plane(folder, frame_id))
    if len(frame.boxed_objects) != len(boxes):
        raise ValueError(f"frame {frame_id} has {len(frame.boxed_objects)} objects, but {len(boxes)} boxes")
    return frame


def outdated_by(path: Path, frames: list[Frame], root: Path, split: str) -> Path | None:
    """A file that changed after the info file was written. Copying changes times too, so the content decides."""
    written, folder = path.stat().st_mtime_ns, root / frames[0].subset

    def newer(file: Path) -> bool:
        return file.exists() and file.stat().st_mtime_ns > written

    listed = list_path(root, split)
    if newer(listed) and read_frame_list(listed, folder / "velodyne") != [frame.frame_id for frame in frames]:
        return listed
    for frame in frames:
        label, calib = (frame_file(folder, kind, frame.frame_id) for kind in ("label_2", "calib"))
        if frame.objects is not None and newer(label) and not _same_objects(read_objects(label), frame.objects):
            return label
        if newer(calib) and not _same_camera(read_camera(calib, (0, 0)), frame.camera):
            return calib
    return None


def _same_objects(a: KittiObjects, b: KittiObjects) -> bool:
    return a.names.tolist() == b.names.tolist() and np.allclose(a.values, b.values, atol=1e-4)


def _same_camera(a: Camera, b: Camera) -> bool:
    pairs = (a.camera_from_lidar, b.camera_from_lidar), (a.image_from_camera, b.image_from_camera)
    return all(np.allclose(*pair, atol=1e-5) for pair in pairs)
