"""Makes a split's infos and object database from the files of the KITTI layout, when they are missing or stale."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from pcdet.console import log
from pcdet.datasets.cache.object_database import ObjectDatabase, collect_objects, read_database
from pcdet.datasets.cache.parallel import read_all
from pcdet.datasets.cache.store import prepared
from pcdet.datasets.kitti.camera import read_camera, read_plane
from pcdet.datasets.kitti.infos import NO_PLANE, Frame, Infos
from pcdet.datasets.kitti.splits import frames_folder, split_frames
from pcdet.datasets.scene import Scene
from pcdet.errors import DataError
from pcdet.io.kitti_labels import DONT_CARE, MAX_OCCLUSION, MAX_TRUNCATION, MIN_HEIGHT, KittiObjects, read_objects
from pcdet.structures.geometry import Array

USUAL_IMAGE_SIZE = (1242, 375)
_SUFFIXES = {"velodyne": ".bin", "calib": ".txt", "label_2": ".txt", "image_2": ".png", "planes": ".txt"}


def frame_file(folder: Path, kind: str, frame_id: str) -> Path:
    return folder.joinpath(kind, frame_id + _SUFFIXES[kind])


def split_infos(root: Path, split: str) -> Infos:
    folder, frame_ids = frames_folder(root, split), split_frames(root, split)
    for kind in ("calib", "label_2")[: 1 if split == "test" else 2]:
        if not (folder / kind).is_dir():
            raise DataError("the folder is missing", path=folder / kind, fix=f"unpack KITTI's {kind} files there")
    has_images = (folder / "image_2").is_dir()
    if not has_images:
        log.warning(f"{folder / 'image_2'} is missing; the field of view assumes images of 1242 x 375 pixels")

    def read(frame_id: str) -> Frame:
        return _read_frame(folder, frame_id, has_images, labelled=split != "test")

    def make(target: Path) -> None:
        Infos.pack(read_all(read, frame_ids, f"Reading {split}")).write(target)

    files = (frame_file(folder, kind, frame) for kind in _SUFFIXES if kind != "velodyne" for frame in frame_ids)
    return Infos.read(prepared(root, f"infos_{split}", frame_ids, files, make))


def split_database(
    root: Path, name: str, infos: Infos, scans: list[Path], read_points: Callable[[Path], Array], columns: int
) -> ObjectDatabase:
    def read(index: int) -> tuple[Scene, Array]:
        frame = infos[index]
        scene = Scene(frame.frame_id, read_points(scans[index]), frame.boxes, frame.boxed_objects.names)
        return scene, difficulties(frame.boxed_objects)

    frames = list(zip(infos.subsets.tolist(), infos.frame_ids.tolist(), strict=True))
    labels = (frame_file(root / subset, kind, frame) for kind in ("calib", "label_2") for subset, frame in frames)
    folder = prepared(
        root, name, [frames, columns], [*scans, *labels], lambda own: collect_objects(own, len(infos), read)
    )
    return read_database(folder, columns)


def difficulties(objects: KittiObjects) -> Array:
    """0 for easy, 1 for moderate, 2 for hard, and -1 beyond."""
    height = objects.bbox[:, 3:] - objects.bbox[:, 1:2] + 1  # OpenPCDet counts both end pixels here
    visible = (objects.occluded[:, None] <= MAX_OCCLUSION) & (objects.truncated[:, None] <= MAX_TRUNCATION)
    within_level = visible & (height >= MIN_HEIGHT)
    return np.where(within_level.any(1), within_level.argmax(1), -1)


def optional_plane(folder: Path, frame_id: str) -> Array:
    path = frame_file(folder, "planes", frame_id)
    return read_plane(path) if path.exists() else NO_PLANE


def _read_frame(folder: Path, frame_id: str, has_images: bool, labelled: bool) -> Frame:
    size = image_size(frame_file(folder, "image_2", frame_id)) if has_images else USUAL_IMAGE_SIZE
    camera = read_camera(frame_file(folder, "calib", frame_id), size)
    objects = read_objects(frame_file(folder, "label_2", frame_id)) if labelled else None
    boxes = camera.lidar_boxes(objects[objects.names != DONT_CARE]) if objects else np.zeros((0, 7), np.float32)
    return Frame(frame_id, folder.name, camera, objects, boxes, optional_plane(folder, frame_id))


def image_size(path: Path) -> tuple[int, int]:
    found = next((file for file in (path, path.with_suffix(".jpg")) if file.exists()), path)
    try:
        with Image.open(found, formats=("PNG", "JPEG")) as image:
            return image.size
    except (OSError, Image.DecompressionBombError) as error:
        problem = "the image is damaged" if found.exists() else "the image is missing"
        raise DataError(problem, path=found, fix="restore it, or take the frame out of the split list") from error
