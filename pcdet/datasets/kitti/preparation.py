"""Makes a split's infos and object database from the files of the KITTI layout, when they are missing or stale."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pcdet.console import log
from pcdet.datasets.cache.object_database import ObjectDatabase, collect_objects, read_database
from pcdet.datasets.cache.parallel import read_all
from pcdet.datasets.cache.store import prepared
from pcdet.datasets.kitti.camera import UNKNOWN_IMAGE_SIZE, KittiCamera, are_turned, read_camera, read_plane
from pcdet.datasets.kitti.infos import NO_PLANE, Frame, Infos
from pcdet.datasets.kitti.splits import frames_folder, split_frames
from pcdet.datasets.scene import Scene
from pcdet.errors import DataError
from pcdet.io.images import find_image, read_image_size
from pcdet.io.kitti_labels import DONT_CARE, MAX_OCCLUSION, MAX_TRUNCATION, MIN_HEIGHT, KittiObjects, read_objects
from pcdet.structures.geometry import Array

USUAL_IMAGE_SIZE = (1242, 375)  # pixels
_KITTI_FOCAL_LENGTHS = (707.0493, 707.0912, 718.3351, 718.856, 721.5377)  # pixels; one for each day of recording
_SUFFIXES = {"velodyne": ".bin", "calib": ".txt", "label_2": ".txt", "image_2": ".png", "planes": ".txt"}


def frame_file(folder: Path, kind: str, frame_id: str) -> Path:
    """Return the path of a frame's file, such as `training/calib/000008.txt` for the kind `calib`."""
    return _kind_folder(folder, kind) / (frame_id + _SUFFIXES[kind])


def image_folder(folder: Path) -> Path:
    """Return the folder, under `training` or `testing`, of the images of the camera that the labels refer to."""
    return _kind_folder(folder, "image_2")


def _kind_folder(folder: Path, kind: str) -> Path:
    """Conversions of Waymo number their cameras from the front one, and `label_2` has only what a side camera sees."""
    if kind == "label_2" and (folder / "label_all").is_dir():
        return folder / "label_all"
    if kind == "image_2" and (folder / "image_0").is_dir() and (folder / "label_0").is_dir():
        return folder / "image_0"
    return folder / kind


def frame_camera(calibration: Path, image: Path) -> KittiCamera:
    """Read a calibration and its image's size. If the image's whole folder is missing, see `assumed_image_sizes`."""
    if image.parent.is_dir():
        return read_camera(calibration, image_size(image))
    camera = read_camera(calibration)
    return dataclasses.replace(camera, image_size=assumed_image_sizes(camera.image_from_camera))


def assumed_image_sizes(image_from_camera: Array) -> Array:
    """`[..., 2]` for projections `[..., 3, 4]`: the usual size for KITTI's own cameras, and otherwise unknown."""
    is_kittis = np.isclose(image_from_camera[..., 0, :1], _KITTI_FOCAL_LENGTHS, rtol=0, atol=1e-3).any(
        -1, keepdims=True
    )
    return np.where(is_kittis, USUAL_IMAGE_SIZE, UNKNOWN_IMAGE_SIZE)


def split_infos(root: Path, split: str) -> Infos:
    """Open the infos of a split, and prepare them first if need be. The split `test` has no labels.

    Raises:
        DataError: If a folder is missing, or a frame's label, calibration, image or plane is malformed.
    """
    folder = frames_folder(root, split)
    frame_ids = split_frames(root, split)
    labelled = split != "test"
    _require_folder(folder, "calib")
    if labelled:
        _require_folder(folder, "label_2")

    def read(frame_id: str) -> Frame:
        return _read_frame(folder, frame_id, labelled)

    def make(target: Path) -> None:
        frames = read_all(read, frame_ids, f"Reading {split}")
        Infos.pack(frames).write(target)

    inputs = []
    for kind in ("calib", "label_2", "image_2", "planes"):
        inputs += [frame_file(folder, kind, frame_id) for frame_id in frame_ids]
    infos = Infos.read(prepared(root, f"infos_{split}", frame_ids, inputs, make))
    if not image_folder(folder).is_dir():
        infos = _without_images(infos, image_folder(folder))
    return _with_true_headings(infos)


def _without_images(infos: Infos, missing_folder: Path) -> Infos:
    """Say what is assumed. Infos that pcdet 0.1 prepared have KITTI's size for any camera, so that is decided anew."""
    sizes = assumed_image_sizes(infos.image_from_camera)
    if sizes.all():
        log.warning(f"{missing_folder} is missing; the field of view assumes images of 1242 x 375 pixels")
    else:
        log.warning(f"{missing_folder} is missing, so the field of view is unknown, and no scan is cropped to it")
    return dataclasses.replace(infos, image_sizes=sizes)


def _with_true_headings(infos: Infos) -> Infos:
    """Infos that pcdet 0.1 prepared have wrong headings where the camera is turned."""
    turned = np.flatnonzero(are_turned(infos.camera_from_lidar))
    if len(turned) == 0:
        return infos
    boxes = np.array(infos.boxes)
    for index in turned.tolist():
        frame = infos[index]
        boxes[infos.box_starts[index] : infos.box_starts[index + 1]] = frame.camera.lidar_boxes(frame.boxed_objects)
    return dataclasses.replace(infos, boxes=boxes)


def split_database(
    root: Path, name: str, infos: Infos, scans: list[Path], read_points: Callable[[Path], Array], columns: int
) -> ObjectDatabase:
    """Open the object database of some frames, and prepare it first if need be.

    Args:
        root: The data set's folder.
        name: The name of the prepared folder.
        infos: The frames.
        scans: Each frame's file of points.
        read_points: Reads such a file.
        columns: The number of values for each point.
    """

    def read(index: int) -> tuple[Scene, Array]:
        frame = infos[index]
        objects = frame.boxed_objects
        scene = Scene(frame.frame_id, read_points(scans[index]), frame.boxes, objects.names)
        return scene, difficulties(objects)

    def make(target: Path) -> None:
        collect_objects(target, len(infos), read)

    frames = list(zip(infos.subsets.tolist(), infos.frame_ids.tolist(), strict=True))
    inputs = list(scans)
    for kind in ("calib", "label_2"):
        inputs += [frame_file(root / subset, kind, frame_id) for subset, frame_id in frames]
    recipe: list[object] = [frames, columns]
    if are_turned(infos.camera_from_lidar).any():  # what pcdet 0.1 prepared for these must not be reused
        recipe.append("turned cameras")
    return read_database(prepared(root, name, recipe, inputs, make), columns)


def difficulties(objects: KittiObjects) -> Array:
    """Return each object's easiest level `[N]`: 0 for easy, 1 for moderate, 2 for hard, and -1 beyond."""
    pixel_height = objects.bbox[:, 3:] - objects.bbox[:, 1:2] + 1  # OpenPCDet counts both end pixels here
    visible = (objects.occluded[:, None] <= MAX_OCCLUSION) & (objects.truncated[:, None] <= MAX_TRUNCATION)
    within_level = visible & (pixel_height >= MIN_HEIGHT)  # [N, 3]
    return np.where(within_level.any(1), within_level.argmax(1), -1)


def optional_plane(folder: Path, frame_id: str) -> Array:
    """Read a frame's road plane `[4]` in the camera frame. It is NaN if the frame has none."""
    path = frame_file(folder, "planes", frame_id)
    if not path.exists():
        return NO_PLANE
    return read_plane(path)


def image_size(path: Path) -> tuple[int, int]:
    """Read the width and height from the header of a PNG, or of the JPEG that stands in its place.

    Raises:
        DataError: If the image is missing or damaged.
    """
    try:
        return read_image_size(find_image(path.parent, path.stem))
    except DataError as error:
        error.fix = "restore it, or take the frame out of the split list"
        raise


def _require_folder(folder: Path, kind: str) -> None:
    if not _kind_folder(folder, kind).is_dir():
        raise DataError("the folder is missing", path=folder / kind, fix=f"unpack KITTI's {kind} files there")


def _read_frame(folder: Path, frame_id: str, labelled: bool) -> Frame:
    camera = frame_camera(frame_file(folder, "calib", frame_id), frame_file(folder, "image_2", frame_id))
    objects = None
    if labelled:
        objects = read_objects(frame_file(folder, "label_2", frame_id))
    boxes = np.zeros((0, 7), np.float32)
    if objects:
        boxes = camera.lidar_boxes(objects[objects.names != DONT_CARE])
    return Frame(frame_id, folder.name, camera, objects, boxes, optional_plane(folder, frame_id))
