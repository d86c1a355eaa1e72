"""A frame's labels, whichever tool wrote them.

Every reader gives boxes `[M, 7]` float64 in the scan's own coordinates, with their class `names`.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.errors import DataError
from pcdet.structures.geometry import Array

MAX_BOXES = 10_000  # in a frame
MAX_NAME = 200  # characters


class Label(NamedTuple):
    """One object in one scan, as a label format's reader gives it.

    Attributes:
        name: Its class.
        box: Seven numbers in the scan's own coordinates: the centre x, y, z, the length along the heading, the width,
            the height, and the heading in radians, counter-clockwise from +x.
        track_id: What names the same object in the recording's other scans. It is empty if the file has none.
    """

    name: str
    box: Sequence[float]
    track_id: str = ""


class Labels(NamedTuple):
    """All objects in one scan."""

    boxes: Array  # [M, 7] float64, in the scan's own coordinates
    names: Array  # [M] str
    track_ids: Array | None = None  # [M] str, unless no object has one

    def as_list(self) -> list[Label]:
        """One `Label` for each box."""
        track_ids = [""] * len(self.names)
        if self.track_ids is not None:
            track_ids = self.track_ids.tolist()
        return list(map(Label, self.names.tolist(), self.boxes[:, :7].tolist(), track_ids))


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


def as_labels(found: Iterable[Label], path: Path) -> Labels:
    """Check what a reader found in the file `path`, and leave out `DontCare` regions.

    A negative size, as after dragging one face through the other, counts by its magnitude.

    Raises:
        DataError: If a box is not finite, has no size or has no usable name.
    """
    labels = list(itertools.islice(found, MAX_BOXES + 1))
    check_box_count(len(labels), path)
    names = [_tidy_name(label.name) for label in labels]
    track_ids = [str(label.track_id) for label in labels]
    boxes = np.array([label.box for label in labels], float).reshape(len(labels), 7)
    boxes[:, 3:6] = np.abs(boxes[:, 3:6])

    is_object = np.array([not is_dont_care(name) for name in names], bool)
    has_usable_name = np.array([0 < len(name) <= MAX_NAME for name in names], bool)
    faults = {
        "has a value that is not a finite number": ~np.isfinite(boxes).all(axis=1),
        "has a size of 0": (boxes[:, 3:6] == 0).any(axis=1),
        f"needs a class name of 1 to {MAX_NAME} characters": ~has_usable_name,
        f"has a track id of over {MAX_NAME} characters": np.array([len(text) > MAX_NAME for text in track_ids], bool),
    }
    for fault, has_fault in faults.items():
        rows = np.flatnonzero(has_fault & is_object)
        if len(rows):
            raise DataError(f"box {rows[0] + 1} {fault}", path=path, fix="correct it, or remove it")

    kept_names = np.array(list(itertools.compress(names, is_object)), str)
    kept_ids = list(itertools.compress(track_ids, is_object))
    if not any(kept_ids):
        return Labels(boxes[is_object], kept_names)
    return Labels(boxes[is_object], kept_names, np.array(kept_ids, str))


def _tidy_name(name: str) -> str:
    """With composed accents, and single spaces between the words."""
    return " ".join(unicodedata.normalize("NFC", name).split())
