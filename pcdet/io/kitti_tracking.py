"""KITTI's tracking files. A line is a frame's number and a track id, and then that of an object file."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pcdet.io.kitti_labels import KittiObjects, parse_objects
from pcdet.io.rows import Row, read_rows
from pcdet.structures.geometry import Array

MAX_FRAMES = 1_000_000  # in a sequence

_FEWEST_FIELDS = 14


def rows_by_frame(path: Path) -> dict[int, list[Row]]:
    """Group a file's lines by their frame's number.

    Raises:
        DataError: If a line is too short, or does not begin with a frame's number and a track id.
    """
    rows_of_frame: dict[int, list[Row]] = defaultdict(list)
    for index, row in enumerate(read_rows(path)):
        if index == 0 and not row.has_numbers():  # a header
            continue
        if len(row.fields) < _FEWEST_FIELDS:
            raise row.error(f"the line has {len(row.fields)} fields, and a label has 17", "correct or remove it")
        frame, _ = row._replace(fields=row.fields[:2]).numbers(names=["the frame number", "the track id"])
        if not frame.is_integer() or not 0 <= frame < MAX_FRAMES:
            raise row.error(f"the frame number is {frame:g}", f"count the frames from 0 to at most {MAX_FRAMES - 1:,}")
        rows_of_frame[int(frame)].append(row)
    return rows_of_frame


def parse_frame(rows: Sequence[Row], scored: bool = False) -> KittiObjects:
    """The objects of one frame's lines, which must end in a score if `scored`."""
    return parse_objects((row._replace(fields=row.fields[2:]) for row in rows), scored)


def read_sequence(path: Path) -> tuple[Array, KittiObjects]:
    """Read a file of results: each object's frame number `[N]`, and the objects."""
    frames = {frame: parse_frame(rows, scored=True) for frame, rows in rows_by_frame(path).items()}
    numbers = np.repeat(np.array(list(frames), np.int64), [len(objects) for objects in frames.values()])
    return numbers, KittiObjects.concatenate(list(frames.values()))
