"""A frame's labels, whichever tool wrote them.

Every reader gives boxes `[M, 7]` float64 in the scan's own coordinates, with their class `names`.
"""

import re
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
    """A key under which names are one class if they differ only in letter case, spacing or the encoding of accents."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_,;-]", "", folded)


def is_dont_care(name: str) -> bool:
    """Whether the name marks a region that is not labelled, as KITTI's `DontCare` does."""
    return name_key(name) == "dontcare"


def check_box_count(count: int, path: Path) -> None:
    """Refuse a frame with more boxes than the limit."""
    if count > MAX_BOXES:
        raise DataError(f"a frame has more than {MAX_BOXES:,} boxes", path=path, fix="cut the scene into tiles")


def as_labels(entries: Sequence[Entry], path: Path) -> Labels:
    """Check what a reader found in the file `path`, and leave out `DontCare` regions.

    A negative size, as after dragging one face through the other, counts by its magnitude.

    Raises:
        DataError: If a box is not finite, has no size or has no usable name.
    """
    check_box_count(len(entries), path)
    names = [_tidy_name(name) for name, _ in entries]
    boxes = np.array([box for _, box in entries], float).reshape(len(entries), 7)
    boxes[:, 3:6] = np.abs(boxes[:, 3:6])

    is_object = np.array([not is_dont_care(name) for name in names], bool)
    has_usable_name = np.array([0 < len(name) <= MAX_NAME for name in names], bool)
    faults = {
        "has a value that is not a finite number": ~np.isfinite(boxes).all(axis=1),
        "has a size of 0": (boxes[:, 3:6] == 0).any(axis=1),
        f"needs a class name of 1 to {MAX_NAME} characters": ~has_usable_name,
    }
    for fault, has_fault in faults.items():
        rows = np.flatnonzero(has_fault & is_object)
        if len(rows):
            raise DataError(f"box {rows[0] + 1} {fault}", path=path, fix="correct it, or remove it")
    return Labels(boxes[is_object], names=np.array(names, str)[is_object])


def _tidy_name(name: str) -> str:
    """With composed accents, and single spaces between the words."""
    return " ".join(unicodedata.normalize("NFC", name).split())
