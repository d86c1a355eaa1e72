"""Boxes in nuScenes' global frame, and the benchmark's result file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcdet.io.atomic import atomic_write
from pcdet.io.documents import expecting, read_json
from pcdet.structures.geometry import Array

CLASSES = (
    *("car", "truck", "bus", "trailer", "construction_vehicle"),
    *("pedestrian", "motorcycle", "bicycle", "traffic_cone", "barrier"),
)
BICYCLE_RACK = "bicycle_rack"
MAX_BOXES = 500  # in a sample's results
MAX_BYTES = 8 << 30  # of a table or a result file
_KEYS = {"names": "detection_name", "scores": "detection_score", "attributes": "attribute_name"}
_VECTORS = {"translation": 3, "size": 3, "rotation": 4, "velocity": 2}


@dataclass(frozen=True)
class GlobalBoxes:
    samples: Array  # [N] int: positions in a list of sample tokens
    names: Array  # [N] str
    translation: Array  # [N, 3] metres: the centre
    size: Array  # [N, 3] metres: width, length, height
    rotation: Array  # [N, 4] quaternions: w, x, y, z
    velocity: Array  # [N, 2] metres per second, or NaN
    attributes: Array  # [N] str, or empty
    scores: Array  # [N]; for a label, its LiDAR and radar points

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: Array) -> "GlobalBoxes":
        return GlobalBoxes(**{key: values[rows] for key, values in vars(self).items()})


def write_results(path: Path, tokens: Sequence[str], boxes: GlobalBoxes) -> None:
    """The file that the benchmark's server takes. `boxes` are sorted by sample."""
    meta = {f"use_{kind}": kind == "lidar" for kind in ("camera", "lidar", "radar", "map", "external")}
    keys, starts = {key: key for key in _VECTORS} | _KEYS, np.searchsorted(boxes.samples, np.arange(len(tokens) + 1))
    with atomic_write(path) as file:
        file.write(f'{{"meta": {json.dumps(meta)}, "results": {{'.encode())
        for number, token in enumerate(tokens):
            rows = zip(
                *(getattr(boxes, key)[starts[number] : starts[number + 1]].tolist() for key in keys), strict=True
            )
            own = [{"sample_token": token, **dict(zip(keys.values(), row, strict=True))} for row in rows]
            file.write(f"{',' * (number > 0)}\n{json.dumps(token)}: {json.dumps(own)}".encode())
        file.write(b"\n}}\n")


def read_results(path: Path) -> tuple[list[str], GlobalBoxes]:
    with expecting("a nuScenes result file", path):
        results = read_json(path, MAX_BYTES)["results"]
        counts, boxes = [len(own) for own in results.values()], [box for own in results.values() for box in own]
        vectors = {
            key: np.array([box[key] for box in boxes], float).reshape(len(boxes), n) for key, n in _VECTORS.items()
        }
        others = {
            key: np.array([box[name] for box in boxes], float if key == "scores" else str)
            for key, name in _KEYS.items()
        }
        found = GlobalBoxes(np.arange(len(counts)).repeat(counts), **vectors, **others)
        if max(counts, default=0) > MAX_BOXES:
            raise ValueError(f"a sample has {max(counts)} boxes, and the benchmark allows {MAX_BOXES}")
        if unknown := set(found.names.tolist()) - set(CLASSES):
            raise ValueError(f"{min(unknown)!r} is not one of its ten classes")
        if not all(np.isfinite(own).all() for own in (found.translation, found.size, found.rotation, found.scores)):
            raise ValueError("a box or a score is not finite")
        if (found.size <= 0).any() or not found.rotation.any(1).all():
            raise ValueError("a box has no size or no rotation")
    return list(results), found
