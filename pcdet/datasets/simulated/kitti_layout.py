"""Writes simulated scenes as a KITTI folder."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from pcdet.console import log, track
from pcdet.datasets.kitti.camera import Camera
from pcdet.datasets.kitti.preparation import USUAL_IMAGE_SIZE, frame_file
from pcdet.datasets.kitti.splits import list_path
from pcdet.datasets.simulated.files import claim_folder, write_file
from pcdet.datasets.simulated.lidar import LEAST_HITS, Scan, scan
from pcdet.datasets.simulated.street import Street, random_street
from pcdet.io.kitti_labels import KittiObjects, format_objects
from pcdet.structures.geometry import Array

CAMERA = Camera(
    camera_from_lidar=np.array([[0, -1, 0, 0], [0, 0, -1, -0.08], [1, 0, 0, -0.27], [0, 0, 0, 1]]),
    image_from_camera=np.array([[720.0, 0, 620, 0], [0, 720, 175, 0], [0, 0, 1, 0]]),
    image_size=np.array(USUAL_IMAGE_SIZE),
)
_VISIBLE_AT_LEVEL = np.array([0.85, 0.5, 0.2])  # the least share for occlusion levels 0, 1 and 2


def write_dataset(root: Path, train: int, val: int, seed: int = 0) -> None:
    """A frame depends only on the seed and its number. Files that would not change keep their times."""
    claim_folder(root)
    frames = [f"{number:06}" for number in range(train + val)]
    blank = io.BytesIO()
    Image.new("1", USUAL_IMAGE_SIZE).save(blank, "PNG")
    for number, frame in enumerate(track(frames, "Simulating", len(frames))):
        rng = np.random.default_rng([seed, number])
        street = random_street(rng)
        seen = scan(street, rng)
        plane = street.ground @ np.linalg.inv(CAMERA.camera_from_lidar)
        contents = {
            "velodyne": seen.points.astype("<f4").tobytes(),
            "label_2": format_objects(_labels(street, seen)).encode(),
            "calib": _calibration().encode(),
            "planes": f"WIDTH 4\nHEIGHT 1\n{_numbers(plane)}\n".encode(),
            "image_2": blank.getvalue(),
        }
        for kind, content in contents.items():
            write_file(frame_file(root / "training", kind, frame), content)
    for split, own in {"train": frames[:train], "val": frames[train:]}.items():
        write_file(list_path(root, split), "".join(f"{frame}\n" for frame in own).encode())
    log.info(f"{train} training and {val} validation scenes are in {root}. They are simulated, not real data.")


def _labels(street: Street, seen: Scan) -> KittiObjects:
    count = len(street.cars)
    objects = CAMERA.objects(street.cars, np.full(count, "Car"), np.full(count, -1))
    whole, clipped = ((box[:, 2:] - box[:, :2]).prod(1) for box in (CAMERA.outlines(street.cars), objects.bbox))
    states = {"truncated": 1 - clipped / whole, "occluded": (seen.visible[:, None] < _VISIBLE_AT_LEVEL).sum(1)}
    return KittiObjects.from_fields(**objects.fields() | states)[(seen.hits >= LEAST_HITS) & (clipped > 0)]


def _calibration() -> str:
    matrices = dict.fromkeys(("P0", "P1", "P2", "P3"), CAMERA.image_from_camera)
    matrices |= {"R0_rect": np.eye(3), "Tr_velo_to_cam": CAMERA.camera_from_lidar[:3], "Tr_imu_to_velo": np.eye(3, 4)}
    return "".join(f"{name}: {_numbers(matrix)}\n" for name, matrix in matrices.items())


def _numbers(values: Array) -> str:
    return " ".join(f"{value:.8g}" for value in values.ravel())
