"""Which frames of a folder a split has."""

import re
from collections.abc import Sequence
from pathlib import Path

from pcdet.console import log
from pcdet.datasets.custom.layout import natural_order
from pcdet.datasets.custom.project import Frame, Project
from pcdet.errors import DataError, first_few
from pcdet.io.rows import read_rows

Span = tuple[str, str]  # the first and the last frame


def list_file(root: Path, split: str) -> Path:
    return root / "ImageSets" / f"{split}.txt"


def split_frames(project: Project, split: str, held_out: Sequence[Span] | None) -> list[Frame]:
    """With `held_out`, `val` is the labelled frames in those spans and `train` the others. Otherwise lists decide."""
    path = list_file(project.root, split)
    if held_out is None and path.is_file():
        frames = _listed(project, path)
    elif split == "all":
        frames = project.labelled or project.frames
    elif held_out is not None and split in ("train", "val"):
        spans = [(natural_order(first), natural_order(last)) for first, last in held_out]
        is_held = {own.frame_id: any(a <= natural_order(own.frame_id) <= b for a, b in spans) for own in project.frames}
        frames = [frame for frame in project.labelled if is_held[frame.frame_id] == (split == "val")]
        if split == "train" and (others := [frame.frame_id for frame in project.frames if frame.labels is None]):
            log.warning(f"{len(others)} scans have no label file and are left out: {first_few(others)}")
    else:
        fix = "write it, with one frame name on each line; or set DATA_CONFIG.HELD_OUT, as `pcdet init` does"
        raise DataError("the split list is missing", path=path, fix=fix)
    if not frames:
        fix = "correct DATA_CONFIG.HELD_OUT, or label more frames" if held_out is not None else "list some"
        raise DataError(
            f"the split {split} has no labelled frames", path=path if path.is_file() else project.root, fix=fix
        )
    return frames


def _listed(project: Project, path: Path) -> list[Frame]:
    """A line may give the scan's file name, or have lost its leading zeros to a spreadsheet."""
    known = {key: own for own in project.frames for key in (_loose(own.frame_id), _loose(own.scan.name))}
    known |= {frame.frame_id: frame for frame in project.frames}
    frames = []
    for row in read_rows(path):
        name = " ".join(row.fields)
        if (frame := known.get(name) or known.get(_loose(name))) is None:
            raise row.error(f"there is no scan named {name!r:.60}", "restore it, or remove the line")
        frames.append(frame)
    if (unlabelled := [frame for frame in frames if frame.labels is None]) and len(unlabelled) < len(frames):
        problem = (
            f"{len(unlabelled)} of its frames have no label file: {first_few([own.frame_id for own in unlabelled])}"
        )
        raise DataError(problem, path=path, fix="take them off the list; a frame with no objects needs an empty file")
    return frames


def _loose(name: str) -> str:
    return re.sub(r"^0+(?=\d)", "", name).casefold()
