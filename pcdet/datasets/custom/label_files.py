"""Finds the file that holds each scan's labels."""

import filecmp
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pcdet.datasets.custom.layout import list_folder
from pcdet.datasets.label_formats.base import LabelFormat, ScanFolder
from pcdet.datasets.label_formats.supervisely import EPISODE_FILE
from pcdet.datasets.label_formats.tracklets import TRACKLET_FILE
from pcdet.errors import DataError
from pcdet.io.scans import scan_name

# Of these folders of labels, the first has all that the others have.
_ALL_CAMERAS = "label_all"
_STEREO_PAIR = {"label_2", "label_3"}

_Matches = Mapping[Path, Path]  # the label file of each scan that has one


class LabelFinder:
    """Matches scans with label files, and remembers which formats each file may be in.

    Args:
        formats: All formats, by name.
        chosen: The names of those that the config states, whose files come first.
        folder_name: The name of the folder of labels, if the config states it.

    Attributes:
        rival_folders: For each label file, the other folders that have a different file for its scan.
    """

    def __init__(self, formats: Mapping[str, LabelFormat], chosen: Sequence[str], folder_name: str | None) -> None:
        self._formats = formats
        self._chosen = chosen
        self._folder_name = folder_name
        self._found_by: dict[Path, list[str]] = {}
        self.rival_folders: dict[Path, list[Path]] = {}

        chosen_suffixes = [suffix for name in chosen for suffix in formats[name].suffixes]
        other_suffixes = [suffix for label_format in formats.values() for suffix in label_format.suffixes]
        self._prefers_own_files = bool(chosen_suffixes)
        self._suffixes = list(dict.fromkeys([*chosen_suffixes, ".json", *other_suffixes]))  # best first

    def __call__(self, folder: ScanFolder) -> _Matches:
        """Give the label file of each of the folder's scans that has one."""
        own_files = self._own_files(folder)
        matches = next(filter(None, self._options(folder, own_files)), {})
        if matches is not own_files:
            for name, label_format in self._formats.items():
                for path in set(label_format.find(folder).values()):
                    self._found_by.setdefault(path, []).append(name)
        return matches

    def formats_for(self, label_file: Path) -> dict[str, LabelFormat]:
        """The formats that would look for a file in this place."""
        if label_file in self._found_by:
            return {name: self._formats[name] for name in self._found_by[label_file]}
        suffix = label_file.suffix.lower()
        return {name: label_format for name, label_format in self._formats.items() if suffix in label_format.suffixes}

    def _options(self, folder: ScanFolder, own_files: _Matches) -> Iterator[_Matches]:
        """Best first. Files such as MMDetection3D's are made from a scan's own, which may be newer."""
        if self._prefers_own_files:
            yield own_files
        for name in self._chosen:
            yield self._formats[name].find(folder)
        yield folder.file_above(EPISODE_FILE) or folder.file_above(TRACKLET_FILE)
        yield own_files
        for label_format in self._formats.values():
            yield label_format.find(folder)

    def _own_files(self, folder: ScanFolder) -> _Matches:
        """The files that are named like their scans: in a folder of labels, or else beside the scans."""
        matches: dict[Path, Path] = {}
        for label_folder in self._label_folders(folder):
            for scan, path in self._files_in(label_folder, folder.scans).items():
                first = matches.setdefault(scan, path)
                if first != path and _differ(first, path):
                    self.rival_folders.setdefault(first, []).append(label_folder)
        return {**self._files_in(folder.path, folder.scans), **matches}

    def _label_folders(self, folder: ScanFolder) -> Sequence[Path]:
        if self._folder_name is not None:
            places = [ancestor / self._folder_name for ancestor in folder.ancestors[:2]]
            places += [ancestor / self._folder_name / folder.path.name for ancestor in folder.ancestors[2:]]
            return [place for place in places if place.is_dir()]
        by_name = {path.name: path for path in folder.label_folders}
        if _ALL_CAMERAS in by_name:
            return [by_name[_ALL_CAMERAS]]
        if by_name.keys() == _STEREO_PAIR:
            return [by_name["label_2"]]
        return folder.label_folders

    def _files_in(self, label_folder: Path, scans: Sequence[Path]) -> dict[Path, Path]:
        """`a.json` or `a.pcd.json` for `a.pcd`, in any letter case."""
        scan_files = set(scans)
        files = [path for path in list_folder(label_folder) if path.suffix.lower() in self._suffixes]
        files.sort(key=lambda path: self._suffixes.index(path.suffix.lower()))
        by_stem: dict[str, Path] = {}
        for path in files:
            if path not in scan_files:
                by_stem.setdefault(path.stem.casefold(), path)

        matches = {}
        for scan in scans:
            label_file = by_stem.get(scan_name(scan).casefold()) or by_stem.get(scan.name.casefold())
            if label_file is not None:
                matches[scan] = label_file
        return matches


def _differ(one: Path, other: Path) -> bool:
    try:
        return not filecmp.cmp(one, other, shallow=False)
    except OSError as error:
        raise DataError(
            f"cannot read the file ({error.strerror})", path=Path(error.filename), fix="check it"
        ) from error
