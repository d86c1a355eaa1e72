"""Boxes in nuScenes' global frame, and the benchmark's result file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.io.atomic import atomic_write
from pcdet.io.documents import expecting, read_json
from pcdet.structures.geometry import Array

CLASSES = (
    "car",
    "truck",
    "bus",
    "trailer",
    "construction_vehicle",
    "pedestrian",
    "motorcycle",
    "bicycle",
    "traffic_cone",
    "barrier",
)
TRACKED_CLASSES = ("car", "truck", "bus", "trailer", "pedestrian", "motorcycle", "bicycle")
BICYCLE_RACK = "bicycle_rack"
MAX_BOXES = 500  # in a sample's results
MAX_BYTES = 8 << 30  # of a table or a result file

# What a result file declares about the detector's inputs.
_META = {"use_camera": False, "use_lidar": True, "use_radar": False, "use_map": False, "use_external": False}


@dataclass(frozen=True)
class GlobalBoxes:
    """The labels or detections of many samples, in the global frame and in the terms of nuScenes' tables.

    Attributes:
        samples: `[N]` positions in a list of sample tokens.
        names: `[N]` class names.
        translation: `[N, 3]` metres: the centre.
        size: `[N, 3]` metres: width, length, height.
        rotation: `[N, 4]` quaternions: w, x, y, z.
        velocity: `[N, 2]` metres per second, or NaN where unknown.
        attributes: `[N]` names such as `vehicle.parked`, or empty ones.
        scores: `[N]` confidences. For a label, it is the number of LiDAR and radar points in the box.
    """

    samples: Array
    names: Array
    translation: Array
    size: Array
    rotation: Array
    velocity: Array
    attributes: Array
    scores: Array

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: Array | slice) -> "GlobalBoxes":
        return GlobalBoxes(**{key: values[rows] for key, values in vars(self).items()})


def write_results(path: Path, tokens: Sequence[str], boxes: GlobalBoxes, track_ids: Array | None = None) -> None:
    """Write the file that the benchmark's server takes, one sample at a time. `boxes` are sorted by sample.

    With `track_ids: [N]`, which are strings, it is the tracking benchmark's file.
    """
    starts = np.searchsorted(boxes.samples, np.arange(len(tokens) + 1))
    with atomic_write(path) as file:
        file.write(f'{{"meta": {json.dumps(_META)}, "results": {{'.encode())
        for sample, token in enumerate(tokens):
            if sample > 0:
                file.write(b",")
            rows = slice(starts[sample], starts[sample + 1])
            records = _as_records(boxes[rows], token, None if track_ids is None else track_ids[rows])
            file.write(f"\n{json.dumps(token)}: {json.dumps(records)}".encode())
        file.write(b"\n}}\n")


def _as_records(boxes: GlobalBoxes, token: str, track_ids: Array | None) -> list[dict[str, Any]]:
    """One sample's boxes, under the result file's keys."""
    columns = {
        "sample_token": [token] * len(boxes),
        "translation": boxes.translation.tolist(),
        "size": boxes.size.tolist(),
        "rotation": boxes.rotation.tolist(),
        "velocity": boxes.velocity.tolist(),
    }
    if track_ids is None:
        columns["detection_name"] = boxes.names.tolist()
        columns["detection_score"] = boxes.scores.tolist()
        columns["attribute_name"] = boxes.attributes.tolist()
    else:
        columns["tracking_id"] = track_ids.tolist()
        columns["tracking_name"] = boxes.names.tolist()
        columns["tracking_score"] = boxes.scores.tolist()
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def read_results(path: Path) -> tuple[list[str], GlobalBoxes]:
    """Read a result file of any detector, and return its sample tokens and its boxes.

    Raises:
        DataError: If the file is malformed, or breaks the benchmark's rules.
    """
    with expecting("a nuScenes result file", path):
        results = read_json(path, MAX_BYTES)["results"]
        counts = []
        records = []
        for sample_records in results.values():
            counts.append(len(sample_records))
            records += sample_records
        boxes = _from_records(records, counts)
        _check_rules(boxes, counts)
    return list(results), boxes


def _from_records(records: list[dict[str, Any]], counts: list[int]) -> GlobalBoxes:
    """`counts` says how many of the records belong to each sample."""

    def column(key: str, dtype: type) -> Array:
        return np.array([record[key] for record in records], dtype)

    def vectors(key: str, length: int) -> Array:
        return column(key, float).reshape(len(records), length)

    return GlobalBoxes(
        samples=np.arange(len(counts)).repeat(counts),
        translation=vectors("translation", 3),
        size=vectors("size", 3),
        rotation=vectors("rotation", 4),
        velocity=vectors("velocity", 2),
        names=column("detection_name", str),
        scores=column("detection_score", float),
        attributes=column("attribute_name", str),
    )


def _check_rules(boxes: GlobalBoxes, counts: list[int]) -> None:
    """Raise a `ValueError` for what the benchmark cannot score."""
    if max(counts, default=0) > MAX_BOXES:
        raise ValueError(f"a sample has {max(counts)} boxes, and the benchmark allows {MAX_BOXES}")

    unknown_names = set(boxes.names.tolist()) - set(CLASSES)
    if unknown_names:
        raise ValueError(f"{min(unknown_names)!r} is not one of its ten classes")

    for values in (boxes.translation, boxes.size, boxes.rotation, boxes.scores):
        if not np.isfinite(values).all():
            raise ValueError("a box or a score is not finite")

    if (boxes.size <= 0).any() or not boxes.rotation.any(axis=1).all():
        raise ValueError("a box has no size or no rotation")
