"""A frame's labels, whichever tool wrote them."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.errors import DataError
from pcdet.structures.geometry import Array

MAX_BOXES = 10_000  # in a frame
MAX_NAME = 200  # characters
Entry = tuple[str, Sequence[float]]  # a class name, and a box


class Labels(NamedTuple):
    boxes: Array  # [M, 7] float64, in the scan's own coordinates
    names: Array  # [M] str


def name_key(name: str) -> str:
    """Names that differ only in letter case, spacing or the encoding of accents are one class."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ").split())


def check_box_count(count: int, path: Path) -> None:
    if count > MAX_BOXES:
        raise DataError(f"a frame has more than {MAX_BOXES:,} boxes", path=path, fix="cut the scene into tiles")


def as_labels(entries: Sequence[Entry], path: Path) -> Labels:
    """Without DontCare. A negative size, as after dragging one face through the other, counts by its magnitude."""
    check_box_count(len(entries), path)
    kept = [(" ".join(unicodedata.normalize("NFC", name).split()), box) for name, box in entries]
    boxes = np.array([box for _, box in kept], float).reshape(len(kept), 7)
    boxes[:, 3:6] = np.abs(boxes[:, 3:6])
    wanted = np.array([name_key(name) != "dontcare" for name, _ in kept], bool)
    faults = {
        "has a value that is not a finite number": ~np.isfinite(boxes).all(1),
        "has a size of 0": (boxes[:, 3:6] == 0).any(1),
        f"needs a class name of 1 to {MAX_NAME} characters": np.array(
            [not 0 < len(n) <= MAX_NAME for n, _ in kept], bool
        ),
    }
    for fault, rows in faults.items():
        if (rows & wanted).any():
            raise DataError(f"box {(rows & wanted).argmax() + 1} {fault}", path=path, fix="correct it, or remove it")
    return Labels(boxes[wanted], np.array([name for name, _ in kept], str)[wanted])
