"""A scan's detections as a file."""

import re
from collections.abc import Sequence
from pathlib import Path

from pcdet.datasets.custom.conventions import LabelSettings
from pcdet.datasets.custom.layout import scan_folders
from pcdet.errors import DataError
from pcdet.inference.predictor import Prediction
from pcdet.io.atomic import write_bytes, write_json
from pcdet.io.labels import tools
from pcdet.io.labels.boxes import Labels
from pcdet.io.labels.text import format_text_labels
from pcdet.io.scans import SUFFIXES, scan_name

FORMAT_VERSION = 1
_DOCUMENTS = {
    "sustechpoints": tools.sustech_document,
    "labelcloud": tools.label_cloud_document,
    "supervisely": tools.supervisely_document,
}


def find_scans(paths: Sequence[Path]) -> dict[str, Path]:
    """Files, and the scans in folders, by a name that is unique among them. It may have slashes."""
    named: dict[str, Path] = {}
    for path in paths:
        if not path.exists():
            raise DataError("no such file or folder", path=path, fix="give scans, or folders of them")
        folders = dict(scan_folders(path)) if path.is_dir() else {path.parent: [path]}
        if not folders:
            raise DataError("the folder has no scans", path=path, fix=f"give files that end in {' '.join(SUFFIXES)}")
        for folder, scans in folders.items():
            prefix = folder.relative_to(path).parts if len(folders) > 1 else ()
            for scan in scans:
                name = "/".join((*prefix, scan_name(scan)))
                name = name if name not in named or named[name] == scan else f"{name}_{scan.suffix[1:]}"
                if named.setdefault(name, scan) != scan:
                    raise DataError(f"{named[name]} has the same name", path=scan, fix="run them one after the other")
    return named


def result_file(folder: Path, name: str, scan: Path, kind: str) -> Path:
    suffix = {"text": ".txt", "supervisely": f"{scan.suffix}.json"}.get(kind, ".json")
    return folder / (name + suffix)


def write_prediction(path: Path, found: Prediction, scan: Path, kind: str, convention: LabelSettings) -> None:
    """`text` follows the convention of the labels that the model learnt from, so that it reads back the same."""
    if kind == "text":
        write_bytes(path, format_text_labels(Labels(convention.encode(found.boxes[:, :7]), found.names)).encode())
    elif kind in _DOCUMENTS:
        write_json(path, _DOCUMENTS[kind](Labels(found.boxes, found.names), scan))
    else:
        rows = zip(
            found.names.tolist(),
            found.scores.astype(float).round(6).tolist(),
            found.boxes.round(4).tolist(),
            strict=True,
        )
        objects = [
            {"name": name, "score": score, "box": box[:7]} | ({"velocity": box[7:]} if box[7:] else {})
            for name, score, box in rows
        ]
        write_json(path, {"format_version": FORMAT_VERSION, "scan": str(scan), "objects": objects})


def is_prediction(path: Path) -> bool:
    """Whether `write_prediction` wrote this file as json."""
    try:
        with path.open("rb") as file:
            return re.match(rb'\{\s*"format_version": \d+,\s*"scan"', file.read(100)) is not None
    except OSError:
        return False
