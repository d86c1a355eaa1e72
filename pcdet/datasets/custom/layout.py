"""Finds the scans in a folder, and where each one's labels are."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pcdet.errors import DataError
from pcdet.io.scans import SUFFIXES, TEXT_SUFFIXES, scan_name

EPISODE_FILE, TRACKLET_FILE = "annotation.json", "tracklet_labels.xml"
_DEEPEST = 4  # folders below the root
_LABEL_FOLDER = re.compile(r"labels?(_\w+)?|anns?|annos?|annotations?", re.IGNORECASE)
_OTHER_FOLDER = re.compile(
    r"\..*|__MACOSX|calib\w*|planes|imagesets|images?(_\w+)?|related_images|oxts|gt_database\w*|pcdet_prepared",
    re.IGNORECASE,
)
_USUAL_FOLDERS = ("points", "velodyne", "lidar", "pointcloud", "pointclouds", "scans")  # best first


class Entry(NamedTuple):
    frame_id: str
    scan: Path
    labels: Path | None  # the frame's own file, or one for its whole folder


def natural_order(text: str) -> list[tuple[int, str]]:
    """scan_9 comes before scan_10."""
    return [(int(part) if part.isdecimal() else -1, part) for part in re.findall(r"\d{1,99}|\D+", text)]


def scans_in(folder: Path) -> list[Path]:
    """Beside scans of another kind, text files are taken for labels or notes."""
    files = [path for path in _listed(folder) if path.suffix.lower() in SUFFIXES and not path.is_dir()]
    return [path for path in files if path.suffix.lower() not in TEXT_SUFFIXES] or files


def scan_folders(root: Path, depth: int = 0) -> Iterator[tuple[Path, list[Path]]]:
    if scans := scans_in(root):
        yield root, scans
    for folder in _folders(root) if depth < _DEEPEST else ():
        if not _LABEL_FOLDER.fullmatch(folder.name) and not _OTHER_FOLDER.fullmatch(folder.name):
            yield from scan_folders(folder, depth + 1)


def find_frames(root: Path) -> list[Entry]:
    """In natural order. With several folders of scans, a frame's name begins with its recording's path."""
    found = {folder: _with_labels(root, folder, scans) for folder, scans in scan_folders(root)}
    if not found:
        fix = f"give the folder that holds them, as {' '.join(SUFFIXES)} files (docs/custom-data.md has the layouts)"
        raise DataError("no scans were found", path=root, fix=fix)
    labelled = {folder: own for folder, own in found.items() if any(entry.labels for entry in own)}
    chosen, taken = {}, set[Path | None]()
    # One set of labels may fit two versions of the scans.
    for folder in sorted(labelled or found, key=lambda own: _usualness(own, found[own][0].scan)):
        if not taken & (files := {entry.labels for entry in found[folder]} - {None}):
            chosen[folder], taken = found[folder], taken | files
    # The last part that all folders share, such as `lidar`, says nothing.
    paths = {folder: folder.relative_to(root).parts for folder in chosen}
    while all(paths.values()) and len({parts[-1] for parts in paths.values()}) == 1:
        paths = {folder: parts[:-1] for folder, parts in paths.items()}
    entries: dict[str, Entry] = {}
    for folder, own in chosen.items():
        for entry in own:
            entry = entry._replace(frame_id="/".join((*paths[folder], entry.frame_id)))
            if (other := entries.setdefault(entry.frame_id, entry)) is not entry:
                raise DataError(f"{other.scan.name} has the same name", path=entry.scan, fix="remove or rename one")
    return sorted(entries.values(), key=lambda entry: natural_order(entry.frame_id))


def _usualness(folder: Path, scan: Path) -> tuple[bool, int]:
    """Least for the likeliest. Text files may be only lists or notes."""
    return scan.suffix.lower() in TEXT_SUFFIXES, (*_USUAL_FOLDERS, folder.name.lower()).index(folder.name.lower())


def _with_labels(root: Path, folder: Path, scans: list[Path]) -> list[Entry]:
    above = [parent for parent in (folder, *folder.parents[:2]) if parent.is_relative_to(root)]
    if shared := next(
        (file for own in above for name in (EPISODE_FILE, TRACKLET_FILE) if (file := own / name).is_file()), None
    ):
        return [Entry(scan_name(scan), scan, shared) for scan in scans]
    files, own_scans = dict[str, Path](), set(scans)
    for place in _label_places(folder, above):
        for path in _listed(place):
            if path.suffix.lower() in (".json", ".txt", ".csv") and path not in own_scans:
                files.setdefault(path.stem.casefold(), path)
    names = ((scan, scan_name(scan), scan.name.casefold()) for scan in scans)
    return [Entry(name, scan, files.get(name.casefold()) or files.get(whole)) for scan, name, whole in names]


def _label_places(folder: Path, above: list[Path]) -> list[Path]:
    """A folder of labels inside the scans' or beside it, `labels/train` for `points/train`, or the scans' own."""
    near, far = (
        [own for parent in parents for own in _folders(parent) if _LABEL_FOLDER.fullmatch(own.name)]
        for parents in (above[:2], above[2:])
    )
    return [*near, *(own / folder.name for own in far if (own / folder.name).is_dir()), folder]


def _folders(folder: Path) -> list[Path]:
    return _listed(folder, only_folders=True)


def _listed(folder: Path, only_folders: bool = False) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            names = [own.name for own in entries if own.name[0] != "." and (not only_folders or own.is_dir())]
    except OSError as error:
        raise DataError(f"cannot list the folder ({error.strerror})", path=folder, fix="check the path") from error
    return [folder / name for name in sorted(names, key=natural_order)]
