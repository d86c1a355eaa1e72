"""The files of `pcdet predict`: finds the scans, and writes each one's detections."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcdet.datasets.custom.layout import scan_folders
from pcdet.errors import DataError
from pcdet.io.atomic import write_json
from pcdet.io.documents import expecting, read_json
from pcdet.io.scans import SUFFIXES, scan_name
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

FORMAT_VERSION = 1  # of pcdet's own json format

_START_OF_A_PREDICTION = re.compile(rb'\{\s*"format_version": \d+,\s*"scan"')


def find_scans(paths: Sequence[Path]) -> dict[str, Path]:
    """List files, and the scans in folders.

    Returns:
        Each scan under a name that is unique among them. A name has slashes if its scan is in one of several
        subfolders.

    Raises:
        DataError: If a path does not exist or has no scans, or two scans cannot be told apart.
    """
    scans: dict[str, Path] = {}
    for path in paths:
        for name, scan in _scans_at(path):
            if name in scans and scans[name] != scan:  # such as a.pcd beside a.bin
                name = f"{name}_{scan.suffix[1:]}"
            if name in scans and scans[name] != scan:
                raise DataError(f"{scans[name]} has the same name", path=scan, fix="run them one after the other")
            scans[name] = scan
    return scans


def _scans_at(path: Path) -> Iterator[tuple[str, Path]]:
    """The file itself or the folder's scans, each with its name."""
    if not path.exists():
        raise DataError("no such file or folder", path=path, fix="give scans, or folders of them")
    if not path.is_dir():
        yield scan_name(path), path
        return

    folders = dict(scan_folders(path))
    if not folders:
        raise DataError("the folder has no scans", path=path, fix=f"give files that end in {' '.join(SUFFIXES)}")
    for folder, scans in folders.items():
        prefix: tuple[str, ...] = ()
        if len(folders) > 1:
            prefix = folder.relative_to(path).parts
        for scan in scans:
            yield "/".join((*prefix, scan_name(scan))), scan


class JsonWriter:
    """Writes pcdet's own format, which alone has scores."""

    def target(self, folder: Path, name: str, scan: Path) -> Path:
        """Where the detections of the scan with that name go."""
        return folder / f"{name}.json"

    def write(self, path: Path, objects: Boxes[Array], scan: Path, header: Mapping[str, object] | None = None) -> None:
        """Write one scan's detections. `header` has the `frame_id` and `stamp_ns` of a recording's cloud."""
        content = {"format_version": FORMAT_VERSION, "scan": str(scan), **(header or {})}
        write_json(path, content | {"objects": _json_objects(objects)})


def _json_objects(objects: Boxes[Array]) -> list[dict[str, Any]]:
    names = objects.names.tolist()
    scores = objects.scores.astype(float).round(6).tolist()
    boxes = objects.boxes.round(4).tolist()
    entries = []
    for row, (name, score, box) in enumerate(zip(names, scores, boxes, strict=True)):
        entry = {"name": name, "score": score, "box": box[:7]}
        if len(box) > 7 and not math.isnan(sum(box[7:])):
            entry["velocity"] = box[7:]
        if "track_ids" in objects.fields:
            entry["track_id"] = int(objects.track_ids[row])
        entries.append(entry)
    return entries


class StoredPrediction(NamedTuple):
    """The content of a file of `JsonWriter`, without any track ids."""

    objects: Boxes[Array]
    scan: Path
    header: dict[str, Any]


def read_prediction(path: Path) -> StoredPrediction:
    """Read a file of `JsonWriter`.

    Raises:
        DataError: If it is something else, or of a later version.
    """
    with expecting("a prediction of pcdet", path, "give only files of `pcdet predict --format json`"):
        content = read_json(path)
        if content["format_version"] > FORMAT_VERSION:
            raise DataError("the prediction is from a later pcdet", path=path, fix="upgrade pcdet")
        entries = content["objects"]
        boxes = np.array([entry["box"] for entry in entries], float).reshape(len(entries), 7)
        scores = np.array([entry["score"] for entry in entries], float).reshape(len(entries))
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all() and (boxes[:, 3:6] > 0).all()):
            raise ValueError("a number is not finite, or a size is not positive")
        if any("velocity" in entry for entry in entries):
            velocities = np.array([entry.get("velocity", [math.nan] * 2) for entry in entries], float)
            boxes = np.column_stack([boxes, velocities.reshape(len(entries), 2)])
        objects = Boxes(boxes, names=np.array([entry["name"] for entry in entries], str), scores=scores)
        header = {}
        if "stamp_ns" in content:
            header = {"frame_id": str(content.get("frame_id", "")), "stamp_ns": int(content["stamp_ns"])}
        return StoredPrediction(objects, Path(content["scan"]), header)


def is_prediction(path: Path) -> bool:
    """Whether `JsonWriter` wrote this file. Any other may hold someone's work."""
    try:
        with path.open("rb") as file:
            start = file.read(100)
    except OSError:
        return False
    return _START_OF_A_PREDICTION.match(start) is not None
