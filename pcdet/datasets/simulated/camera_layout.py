"""Writes simulated scenes with two cameras, in SUSTechPOINTS' layout.

A coin decides whether a car is a `red_car` or a `blue_car`. Nothing else about it follows, so only a model that uses
the images can tell the two classes apart.
"""

import io
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image

from pcdet.console import log, track
from pcdet.datasets.kitti.splits import list_path
from pcdet.datasets.simulated.files import claim_folder, write_file
from pcdet.datasets.simulated.lidar import LEAST_HITS, scan
from pcdet.datasets.simulated.rendering import render
from pcdet.datasets.simulated.street import CLUTTER, Street, random_street
from pcdet.io.coco import encode_mask
from pcdet.io.labels.boxes import Labels
from pcdet.io.labels.text import format_text_labels
from pcdet.structures import Camera
from pcdet.structures.geometry import Array

CLASS_NAMES = ("red_car", "blue_car")
IMAGE_SIZE = (64, 160)  # height and width
MASKS_FILE = "masks_2d.json"

_CAR_COLOURS = np.array([[200, 45, 45], [45, 70, 200]])
_COLOUR_NOISE = 15  # a standard deviation
_INTRINSICS = np.array([[170.0, 0, 80], [0, 170, 16], [0, 0, 1]])
_POSITION = np.array([0.3, 0, -0.1])  # metres from the LiDAR
_BEARINGS = {"left": 0.39, "right": -0.39}  # radians

Record = dict[str, Any]


def write_dataset(root: Path, train: int, val: int, seed: int = 0) -> None:
    """Write `train + val` frames with their images and split lists, and each car's true masks as one COCO file."""
    claim_folder(root)
    cameras = []
    for name, bearing in _BEARINGS.items():
        extrinsics = _camera_from_lidar(bearing)
        calibration = {"extrinsic": extrinsics.ravel().tolist(), "intrinsic": _INTRINSICS.ravel().tolist()}
        write_file(root / "calib" / "camera" / f"{name}.json", json.dumps(calibration).encode())
        cameras.append(Camera.from_calibration(_INTRINSICS, extrinsics, name=name))

    frame_ids = [f"{number:06}" for number in range(train + val)]
    masks: dict[str, list[Record]] = {}
    for number, frame_id in enumerate(track(frame_ids, "Simulating", len(frame_ids))):
        masks |= _write_frame(root, frame_id, cameras, np.random.default_rng([seed, number]))
    write_file(root / MASKS_FILE, json.dumps(_as_coco(masks)).encode())
    for split, split_ids in {"train": frame_ids[:train], "val": frame_ids[train:]}.items():
        write_file(list_path(root, split), "".join(f"{frame_id}\n" for frame_id in split_ids).encode())
    log.info(f"{train} training and {val} validation scenes are in {root}. They are simulated, not real data.")


def _write_frame(root: Path, frame_id: str, cameras: list[Camera], rng: Generator) -> dict[str, list[Record]]:
    """Returns the masks in each image, by its path under `root`."""
    street = random_street(rng)
    scanned = scan(street, rng)
    classes = rng.integers(len(CLASS_NAMES), size=len(street.cars))
    is_labelled = scanned.hits >= LEAST_HITS
    labels = Labels(street.cars[is_labelled], np.array(CLASS_NAMES)[classes[is_labelled]])
    write_file(root / "lidar" / f"{frame_id}.bin", scanned.points.astype("<f4").tobytes())
    write_file(root / "label" / f"{frame_id}.txt", format_text_labels(labels).encode())

    colours = _paint(street, classes, rng)
    masks = {}
    for camera in cameras:
        rendering = render(street, colours, camera, IMAGE_SIZE, rng)
        content = io.BytesIO()
        Image.fromarray(rendering.image).save(content, "PNG")
        file_name = f"camera/{camera.name}/{frame_id}.png"
        write_file(root / file_name, content.getvalue())
        seen = np.setdiff1d(rendering.cars, [CLUTTER])
        masks[file_name] = [_mask_record(rendering.cars == car, int(classes[car])) for car in seen]
    return masks


def _camera_from_lidar(bearing: float) -> Array:
    """`[4, 4]` for a level camera that looks along `bearing`."""
    cos = math.cos(bearing)
    sin = math.sin(bearing)
    matrix = np.eye(4)
    matrix[:3, :3] = np.array([[sin, -cos, 0], [0, 0, -1], [cos, sin, 0]])
    matrix[:3, 3] = matrix[:3, :3] @ -_POSITION
    return matrix


def _paint(street: Street, classes: Array, rng: Generator) -> Array:
    """`[solids, 3]`. Clutter takes any colour, so that colour alone does not make a car."""
    car_colours = _CAR_COLOURS[classes] + rng.normal(0, _COLOUR_NOISE, (len(classes), 3))
    colours = rng.uniform(20, 235, (len(street.solids), 3))
    is_car = street.car_indices != CLUTTER
    colours[is_car] = car_colours[street.car_indices[is_car]]
    return colours


def _mask_record(mask: Array, class_index: int) -> Record:
    """It has no score, which marks it as a label."""
    rows, columns = np.nonzero(mask)
    box = [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
    return {"category_id": class_index + 1, "bbox": list(map(int, box)), "segmentation": encode_mask(mask)}


def _as_coco(masks: dict[str, list[Record]]) -> Record:
    height, width = IMAGE_SIZE
    images = []
    annotations: list[Record] = []
    for image_id, (file_name, records) in enumerate(masks.items(), start=1):
        images.append({"id": image_id, "file_name": file_name, "width": width, "height": height})
        for record in records:
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, **record})
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASS_NAMES, start=1)]
    return {"images": images, "categories": categories, "annotations": annotations}
