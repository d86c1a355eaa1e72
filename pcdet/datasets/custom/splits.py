"""Which frames of a user's folder a split has."""

import re
from collections.abc import Sequence
from pathlib import Path

from pcdet.console import log
from pcdet.datasets.custom.layout import natural_order
from pcdet.datasets.custom.project import Frame, Project
from pcdet.errors import DataError, first_few
from pcdet.io.rows import read_rows

Span = tuple[str, str]  # the ids of the first and the last frame


def list_file(root: Path, split: str) -> Path:
    """Return where the list of a split's frames belongs."""
    return root / "ImageSets" / f"{split}.txt"


def split_frames(project: Project, split: str, held_out: Sequence[Span] | None) -> list[Frame]:
    """Choose a split's frames.

    Args:
        project: All frames.
        split: The split's name. `all` needs no list: it is every labelled frame, or every frame if none is labelled.
        held_out: If given, `val` is the labelled frames in these spans, and `train` the other labelled ones.
            Otherwise the lists in `ImageSets/` decide, or else the info files that the labels come from.

    Raises:
        DataError: If a list is needed and is missing or wrong, or if the split is empty.
    """
    path = list_file(project.root, split)
    if held_out is None and path.is_file():
        frames = _listed_frames(project, path)
    elif split == "all":
        frames = project.labelled or project.frames
    elif held_out is None and frames_of_info_file(project, split):
        frames = frames_of_info_file(project, split)
    elif held_out is not None and split == "val":
        frames = [frame for frame in project.labelled if _is_in_any(frame, held_out)]
    elif held_out is not None and split == "train":
        frames = [frame for frame in project.labelled if not _is_in_any(frame, held_out)]
        _warn_of_unlabelled_scans(project)
    else:
        fix = "write it, with one frame name on each line; or set DATA_CONFIG.HELD_OUT, as `pcdet init` does"
        raise DataError("the split list is missing", path=path, fix=fix)
    if frames:
        return frames

    if not path.is_file():
        path = project.root
    if held_out is None:
        fix = "list some"
    else:
        fix = "correct DATA_CONFIG.HELD_OUT, or label more frames"
    raise DataError(f"the split {split} has no labelled frames", path=path, fix=fix)


def frames_of_info_file(project: Project, split: str) -> list[Frame]:
    """The frames whose labels come from a file like `custom_infos_<split>.pkl`."""
    ending = f"_infos_{split}.pkl"
    return [frame for frame in project.labelled if frame.label_file and frame.label_file.name.endswith(ending)]


def _is_in_any(frame: Frame, spans: Sequence[Span]) -> bool:
    position = natural_order(frame.frame_id)
    return any(natural_order(first) <= position <= natural_order(last) for first, last in spans)


def _warn_of_unlabelled_scans(project: Project) -> None:
    unlabelled = [frame.frame_id for frame in project.frames if frame.labels is None]
    if unlabelled:
        log.warning(f"{len(unlabelled)} scans have no label file and are left out: {first_few(unlabelled)}")


def _listed_frames(project: Project, path: Path) -> list[Frame]:
    """A line may give the scan's file name, or have lost its leading zeros to a spreadsheet."""
    by_name = {}
    for frame in project.frames:
        by_name[_simplified(frame.frame_id)] = frame
        by_name[_simplified(frame.scan.name)] = frame
    for frame in project.frames:  # an exact id wins over another frame's simplified name
        by_name[frame.frame_id] = frame

    frames = []
    for row in read_rows(path):
        name = " ".join(row.fields)
        listed = by_name.get(name) or by_name.get(_simplified(name))
        if listed is None:
            raise row.error(f"there is no scan named {name!r:.60}", "restore it, or remove the line")
        frames.append(listed)

    unlabelled = [frame.frame_id for frame in frames if frame.labels is None]
    if 0 < len(unlabelled) < len(frames):  # a list without any labels is a test split
        problem = f"{len(unlabelled)} of its frames have no label file: {first_few(unlabelled)}"
        raise DataError(problem, path=path, fix="take them off the list; a frame with no objects needs an empty file")
    return frames


def _simplified(name: str) -> str:
    """Without leading zeros and letter case."""
    return re.sub(r"^0+(?=\d)", "", name).casefold()
