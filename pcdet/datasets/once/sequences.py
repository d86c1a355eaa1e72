"""ONCE's splits, and the description of each sequence. Its LiDAR frame has x to the left, y to the back and z up."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.datasets.sequences.infos import RecordedFrame
from pcdet.datasets.sequences.preparation import listed_recordings
from pcdet.datasets.sequences.timeline import NO_POSE, pose_matrices
from pcdet.errors import DataError
from pcdet.io.documents import expecting, read_json
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

_OFFICIAL_SPLITS = {
    "train": (76, 80, 92, 104, 113, 121),
    "val": (27, 28, 112, 201),
    "test": (34, 77, 168, 200, 273, 275, 303, 318, 322, 334),
}
_NANOSECONDS_PER_TICK = 1_000_000  # a frame's id is its time in milliseconds


def split_sequences(root: Path, split: str) -> list[str]:
    """Name a split's sequences: those in `ImageSets/<split>.txt`, or else the official ones."""
    listed = listed_recordings(root, split)
    if listed is not None:
        return with_leading_zeros(listed)
    if split not in _OFFICIAL_SPLITS:
        fix = "write it, with one sequence on each line"
        raise DataError("the split list is missing", path=root / "ImageSets" / f"{split}.txt", fix=fix)
    return [f"{number:06}" for number in _OFFICIAL_SPLITS[split]]


def with_leading_zeros(names: list[str]) -> list[str]:
    """A spreadsheet drops them."""
    return [name.zfill(6) if name.isdecimal() else name for name in names]


def description_file(root: Path, sequence: str) -> Path:
    """Where a sequence's poses and labels are."""
    return root / "data" / sequence / f"{sequence}.json"


def read_sequence(path: Path) -> list[RecordedFrame]:
    """Read a sequence's frames. Many are unlabelled, and as for OpenPCDet, so is one whose list of boxes is empty.

    Raises:
        DataError: If the file is missing or malformed.
    """
    content = read_json(path)
    with expecting("the description of a sequence of ONCE", path, fix="download it again"):
        frames = sorted(map(_frame, content["frames"]), key=lambda frame: frame.time)
        if not frames:
            raise ValueError("it has no frames")
        return frames


def recordings_of_openpcdet(infos: list[dict[str, Any]]) -> dict[str, list[RecordedFrame]]:
    """Its entries are the descriptions' frames, with paths of the machine that wrote them."""
    sequences = defaultdict(list)
    for info in infos:
        sequences[str(info["sequence_id"])].append(_frame(info))
    return sequences


def _frame(record: dict[str, Any]) -> RecordedFrame:
    frame_id = str(record["frame_id"])
    time = int(np.int64(int(frame_id) * _NANOSECONDS_PER_TICK))
    return RecordedFrame(frame_id, time, _pose(record.get("pose")), _objects(record.get("annos")))


def _pose(values: Any) -> Array:
    """It is stored as qx, qy, qz, qw and the translation."""
    if values is None or np.shape(values) != (7,) or not np.any(values[:4]):
        return NO_POSE
    pose = np.array([values], float)
    return pose_matrices(pose[:, [3, 0, 1, 2]], pose[:, 4:])[0]


def _objects(annos: dict[str, Any] | None) -> Boxes[Array] | None:
    if annos is None or len(annos["boxes_3d"]) == 0:
        return None
    names = annos["names"] if "names" in annos else annos["name"]
    return Boxes(np.array(annos["boxes_3d"], float).reshape(len(names), 7), names=np.array(names, str))
