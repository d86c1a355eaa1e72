"""The files of `pcdet predict`: finds the scans, and writes each one's detections."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pcdet.datasets.custom.layout import scan_folders
from pcdet.errors import DataError
from pcdet.inference.predictor import Prediction
from pcdet.io.atomic import write_json
from pcdet.io.scans import SUFFIXES, scan_name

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

    def write(self, path: Path, prediction: Prediction, scan: Path) -> None:
        """Write one scan's detections."""
        write_json(path, {"format_version": FORMAT_VERSION, "scan": str(scan), "objects": _json_objects(prediction)})


def _json_objects(prediction: Prediction) -> list[dict[str, Any]]:
    names = prediction.names.tolist()
    scores = prediction.scores.astype(float).round(6).tolist()
    boxes = prediction.boxes.round(4).tolist()
    objects = []
    for name, score, box in zip(names, scores, boxes, strict=True):
        entry = {"name": name, "score": score, "box": box[:7]}
        if len(box) > 7:
            entry["velocity"] = box[7:]
        objects.append(entry)
    return objects


def is_prediction(path: Path) -> bool:
    """Whether `JsonWriter` wrote this file. Any other may hold someone's work."""
    try:
        with path.open("rb") as file:
            start = file.read(100)
    except OSError:
        return False
    return _START_OF_A_PREDICTION.match(start) is not None
