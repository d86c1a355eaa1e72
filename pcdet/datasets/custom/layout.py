"""Finds the scans in a user's folder, and names its frames."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pcdet.datasets.label_formats.base import ScanFolder
from pcdet.errors import DataError
from pcdet.io.scans import SUFFIXES, TEXT_SUFFIXES, scan_name

_MAX_DEPTH = 4  # folders below the root
_LABEL_FOLDER = re.compile(r"labels?(_\w+)?|anns?|annos?|annotations?", re.IGNORECASE)
_OTHER_FOLDER = re.compile(
    r"\..*|__MACOSX|calib\w*|planes|imagesets|images?(_\w+)?|related_images|oxts|gt_database\w*|pcdet_prepared",
    re.IGNORECASE,
)
_USUAL_FOLDERS = ("points", "velodyne", "lidar", "pointcloud", "pointclouds", "scans")  # best first


class FrameFiles(NamedTuple):
    """Where a frame is stored.

    Attributes:
        frame_id: The scan's name, after that of its recording if there are several.
        scan: Its file of points.
        label_file: The frame's own file, one for its whole folder, or None.
    """

    frame_id: str
    scan: Path
    label_file: Path | None


_Recordings = dict[Path, list[FrameFiles]]  # the frames in each folder of scans


def natural_order(text: str) -> list[tuple[int, str]]:
    """A key for sorting, by which `scan_9` comes before `scan_10`."""
    key = []
    for part in re.findall(r"\d{1,99}|\D+", text):
        if part.isdecimal():
            key.append((int(part), part))
        else:
            key.append((-1, part))
    return key


def scans_in(folder: Path) -> list[Path]:
    """List the scans in one folder. Beside scans of another kind, text files are taken for labels or notes."""
    files = [path for path in list_folder(folder) if path.suffix.lower() in SUFFIXES and not path.is_dir()]
    not_text = [path for path in files if path.suffix.lower() not in TEXT_SUFFIXES]
    return not_text or files


def scan_folders(root: Path, depth: int = 0) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each folder that has scans, with those scans. Folders of labels, images and the like are not entered."""
    scans = scans_in(root)
    if scans:
        yield root, scans
    if depth >= _MAX_DEPTH:
        return
    for folder in list_folder(root, only_folders=True):
        if not _LABEL_FOLDER.fullmatch(folder.name) and not _OTHER_FOLDER.fullmatch(folder.name):
            yield from scan_folders(folder, depth + 1)


def find_frames(root: Path, find_labels: Callable[[ScanFolder], Mapping[Path, Path]]) -> list[FrameFiles]:
    """Find all frames under a folder.

    Args:
        root: The folder.
        find_labels: Gives the label file of each of a folder's scans that has one.

    Returns:
        The frames in natural order. With several folders of scans, a frame's id begins with its recording's path.

    Raises:
        DataError: If there is no scan, or two scans would get the same id.
    """
    found: _Recordings = {}
    for folder, scans in scan_folders(root):
        label_files = find_labels(_scan_folder(root, folder, scans))
        found[folder] = [FrameFiles(scan_name(scan), scan, label_files.get(scan)) for scan in scans]
    if not found:
        fix = f"give the folder that holds them, as {' '.join(SUFFIXES)} files (docs/custom-data.md has the layouts)"
        raise DataError("no scans were found", path=root, fix=fix)
    recordings = _choose_recordings(found)
    prefixes = _id_prefixes(root, list(recordings))

    frames: dict[str, FrameFiles] = {}
    for folder, recording in recordings.items():
        for frame in recording:
            frame_id = "/".join((*prefixes[folder], frame.frame_id))
            if frame_id in frames:
                problem = f"{frames[frame_id].scan.name} has the same name"
                raise DataError(problem, path=frame.scan, fix="remove or rename one")
            frames[frame_id] = frame._replace(frame_id=frame_id)
    return sorted(frames.values(), key=lambda frame: natural_order(frame.frame_id))


def _choose_recordings(found: _Recordings) -> _Recordings:
    """The folders that have labels, or all if none has.

    One set of labels may fit two versions of the scans, such as whole and reduced ones. The likelier version gets it.
    """
    label_files = {folder: _label_files(frames) for folder, frames in found.items()}
    labelled = [folder for folder in found if label_files[folder]]
    candidates = labelled or list(found)
    candidates.sort(key=lambda folder: _rank(folder, found[folder][0].scan))

    chosen = {}
    taken: set[Path] = set()
    for folder in candidates:
        if taken.isdisjoint(label_files[folder]):
            chosen[folder] = found[folder]
            taken |= label_files[folder]
    return chosen


def _label_files(frames: list[FrameFiles]) -> set[Path]:
    return {frame.label_file for frame in frames if frame.label_file is not None}


def _rank(folder: Path, scan: Path) -> tuple[bool, int]:
    """Least for the folder that most likely holds the scans. Text files may be only lists or notes."""
    is_text = scan.suffix.lower() in TEXT_SUFFIXES
    name = folder.name.lower()
    if name in _USUAL_FOLDERS:
        return is_text, _USUAL_FOLDERS.index(name)
    return is_text, len(_USUAL_FOLDERS)


def _id_prefixes(root: Path, folders: list[Path]) -> dict[Path, tuple[str, ...]]:
    """Each folder's path under the root. A last part that all share, such as `lidar`, says nothing and is dropped."""
    prefixes = {folder: folder.relative_to(root).parts for folder in folders}
    while all(prefixes.values()):
        last_parts = {parts[-1] for parts in prefixes.values()}
        if len(last_parts) > 1:
            break
        prefixes = {folder: parts[:-1] for folder, parts in prefixes.items()}
    return prefixes


def _scan_folder(root: Path, folder: Path, scans: list[Path]) -> ScanFolder:
    """Its label folders are those in it or beside it, and `labels/train` for `points/train`."""
    ancestors = [path for path in (folder, *folder.parents[:2]) if path.is_relative_to(root)]
    near = _named_like_labels(ancestors[:2])
    mirrored = [labels / folder.name for labels in _named_like_labels(ancestors[2:])]
    return ScanFolder(folder, scans, ancestors, label_folders=[*near, *filter(Path.is_dir, mirrored)])


def _named_like_labels(parents: list[Path]) -> list[Path]:
    folders = []
    for parent in parents:
        folders += [path for path in list_folder(parent, only_folders=True) if _LABEL_FOLDER.fullmatch(path.name)]
    return folders


def list_folder(folder: Path, only_folders: bool = False) -> list[Path]:
    """List a folder in natural order, without its hidden entries."""
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if not entry.name.startswith(".")]
        if only_folders:
            entries = [entry for entry in entries if entry.is_dir()]
    except OSError as error:
        raise DataError(f"cannot list the folder ({error.strerror})", path=folder, fix="check the path") from error
    names = sorted((entry.name for entry in entries), key=natural_order)
    return [folder / name for name in names]
