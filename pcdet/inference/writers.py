"""The files of `pcdet predict`: finds the scans, and writes each one's detections."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pcdet.datasets.conventions import LabelSettings
from pcdet.datasets.custom.layout import scan_folders
from pcdet.errors import DataError
from pcdet.inference.predictor import Prediction
from pcdet.io.atomic import write_bytes, write_json
from pcdet.io.labels import tools
from pcdet.io.labels.boxes import Labels
from pcdet.io.labels.text import format_text_labels
from pcdet.io.scans import SUFFIXES, scan_name

FORMAT_VERSION = 1  # of pcdet's own json format

_LABELLING_TOOLS = {
    "sustechpoints": tools.sustech_document,
    "labelcloud": tools.label_cloud_document,
    "supervisely": tools.supervisely_document,
}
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


def result_file(folder: Path, name: str, scan: Path, file_format: str) -> Path:
    """Where a scan's detections go, under the name that the format's tool looks for."""
    if file_format == "text":
        return folder / f"{name}.txt"
    if file_format == "supervisely":
        return folder / f"{name}{scan.suffix}.json"
    return folder / f"{name}.json"


def write_prediction(
    path: Path, prediction: Prediction, scan: Path, file_format: str, convention: LabelSettings
) -> None:
    """Write one scan's detections.

    Args:
        path: The file to write.
        prediction: The detections.
        scan: The scan's file, which most formats name.
        file_format: `json`, which alone has scores; `text`; or the name of a labelling tool.
        convention: That of the labels that the model learnt from. `text` follows it, so that it reads back the same.
    """
    if file_format == "text":
        stored = Labels(convention.encode(prediction.boxes[:, :7]), prediction.names)
        write_bytes(path, format_text_labels(stored).encode())
    elif file_format in _LABELLING_TOOLS:
        make_document = _LABELLING_TOOLS[file_format]
        write_json(path, make_document(Labels(prediction.boxes, prediction.names), scan))
    else:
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
    """Whether `write_prediction` wrote this file as json. Any other may hold someone's work."""
    try:
        with path.open("rb") as file:
            start = file.read(100)
    except OSError:
        return False
    return _START_OF_A_PREDICTION.match(start) is not None
