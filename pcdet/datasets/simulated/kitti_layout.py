"""Writes simulated scenes as a KITTI folder."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from pcdet.console import log, track
from pcdet.datasets.kitti.camera import KittiCamera
from pcdet.datasets.kitti.preparation import USUAL_IMAGE_SIZE, frame_file
from pcdet.datasets.kitti.splits import list_path
from pcdet.datasets.simulated.files import claim_folder, write_file
from pcdet.datasets.simulated.lidar import LEAST_HITS, Scan, scan
from pcdet.datasets.simulated.street import Street, random_street
from pcdet.io.kitti_labels import KittiObjects, format_objects
from pcdet.structures.geometry import Array

CAMERA = KittiCamera(
    camera_from_lidar=np.array([[0, -1, 0, 0], [0, 0, -1, -0.08], [1, 0, 0, -0.27], [0, 0, 0, 1]]),
    image_from_camera=np.array([[720.0, 0, 620, 0], [0, 720, 175, 0], [0, 0, 1, 0]]),
    image_size=np.array(USUAL_IMAGE_SIZE),
)
_VISIBLE_AT_LEVEL = np.array([0.85, 0.5, 0.2])  # the least share for occlusion levels 0, 1 and 2


def write_dataset(root: Path, train: int, val: int, seed: int = 0) -> None:
    """Write `train + val` frames and their split lists.

    A frame depends only on the seed and its number. Files that would not change keep their times.
    """
    claim_folder(root)
    frame_ids = [f"{number:06}" for number in range(train + val)]
    blank_image = _blank_image()
    for number, frame_id in enumerate(track(frame_ids, "Simulating", len(frame_ids))):
        rng = np.random.default_rng([seed, number])
        street = random_street(rng)
        scanned = scan(street, rng)
        contents = {
            "velodyne": scanned.points.astype("<f4").tobytes(),
            "label_2": format_objects(_labels(street, scanned)).encode(),
            "calib": _calibration().encode(),
            "planes": _road_plane(street).encode(),
            "image_2": blank_image,
        }
        for kind, content in contents.items():
            write_file(frame_file(root / "training", kind, frame_id), content)

    for split, split_ids in {"train": frame_ids[:train], "val": frame_ids[train:]}.items():
        lines = [f"{frame_id}\n" for frame_id in split_ids]
        write_file(list_path(root, split), "".join(lines).encode())
    log.info(f"{train} training and {val} validation scenes are in {root}. They are simulated, not real data.")


def _blank_image() -> bytes:
    """Only an image's size is ever read."""
    content = io.BytesIO()
    Image.new("1", USUAL_IMAGE_SIZE).save(content, "PNG")
    return content.getvalue()


def _labels(street: Street, scanned: Scan) -> KittiObjects:
    """The cars that enough rays hit and that the camera sees, with KITTI's truncation and occlusion."""
    count = len(street.cars)
    objects = CAMERA.objects(street.cars, np.full(count, "Car"), np.full(count, -1))
    whole_areas = _areas(CAMERA.outlines(street.cars))
    areas_in_image = _areas(objects.bbox)
    visibility = {
        "truncated": 1 - areas_in_image / whole_areas,
        "occluded": (scanned.visible[:, None] < _VISIBLE_AT_LEVEL).sum(axis=1),
    }
    is_labelled = (scanned.hits >= LEAST_HITS) & (areas_in_image > 0)
    return KittiObjects.from_fields(**(objects.fields() | visibility))[is_labelled]


def _areas(rectangles: Array) -> Array:
    """Of `[N, 4]`: left, top, right, bottom."""
    return (rectangles[:, 2:] - rectangles[:, :2]).prod(axis=1)


def _calibration() -> str:
    """A calibration file in which all four cameras are the same."""
    matrices = dict.fromkeys(("P0", "P1", "P2", "P3"), CAMERA.image_from_camera)
    matrices["R0_rect"] = np.eye(3)
    matrices["Tr_velo_to_cam"] = CAMERA.camera_from_lidar[:3]
    matrices["Tr_imu_to_velo"] = np.eye(3, 4)
    return "".join(f"{name}: {_numbers(matrix)}\n" for name, matrix in matrices.items())


def _road_plane(street: Street) -> str:
    """A plane file, which is in the camera's frame."""
    plane = street.ground @ np.linalg.inv(CAMERA.camera_from_lidar)
    return f"WIDTH 4\nHEIGHT 1\n{_numbers(plane)}\n"


def _numbers(values: Array) -> str:
    return " ".join(f"{value:.8g}" for value in values.ravel())
