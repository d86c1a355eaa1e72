"""Writes detections as label files, so that they can be corrected in a labelling tool and then trained on."""

from pathlib import Path

from pcdet.datasets.conventions import LabelSettings
from pcdet.datasets.custom.layout import list_folder
from pcdet.datasets.custom.readings import read_as, recognising
from pcdet.datasets.label_formats.base import LABEL_FORMATS, LabelFile, LabelFormat
from pcdet.errors import ConfigError, DataError
from pcdet.io.atomic import write_bytes
from pcdet.io.labels.boxes import Labels
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

_EXAMINED_FILES = 50


class PrelabelWriter:
    """Writes one label format, as the project in the target folder has it.

    Args:
        name: A label format, or a tool that has several.
        folder: Where the files go.
        convention: That of the labels which the model learnt from. Text, and the format that those had, follow it, so
            that the files read back the same.
        scan_scale: The metres in a unit of the scans.
        with_track_ids: Whether the boxes will have them, so that a format without a place for them is refused.

    Raises:
        ConfigError: If there is no such format, it cannot be written, or it is not clear which of a tool's is meant.
    """

    def __init__(
        self, name: str, folder: Path, convention: LabelSettings, scan_scale: float, with_track_ids: bool = False
    ) -> None:
        name = _choose_format(name, folder, convention)
        self._format: LabelFormat = LABEL_FORMATS.classes[name]()
        if with_track_ids and not self._format._writes_track_ids:
            fix = "use json, text, sustechpoints, supervisely, openlabel, xtreme1, or one of labelCloud's JSON formats"
            raise ConfigError(f"the format {name} has no place for track ids", fix=fix)
        self._convention = convention
        self._follows_convention = name == "text" or name in convention.format
        self._scan_scale = scan_scale

    def target(self, folder: Path, name: str, scan: Path) -> Path:
        """Where the labels of the scan with that name go."""
        return folder / self._format.file_name(scan, name)

    def write(self, path: Path, objects: Boxes[Array], scan: Path) -> None:
        """Write one scan's detections, without their scores and velocities."""
        boxes = objects.boxes[:, :7].copy()
        track_ids = None
        if "track_ids" in objects.fields:
            track_ids = objects.track_ids.astype(str)
        if self._follows_convention:
            boxes[:, :6] *= self._scan_scale
            boxes = self._convention.encode(boxes)
        text = self._format.write(Labels(boxes, objects.names, track_ids).as_list(), LabelFile(path, [scan]))
        write_bytes(path, text.encode(errors="backslashreplace"))  # JSON's escape, for a file name that is not UTF-8


def _choose_format(name: str, folder: Path, convention: LabelSettings) -> str:
    writable = {key: kind for key, kind in LABEL_FORMATS.classes.items() if kind.write is not LabelFormat.write}
    family = [key for key, kind in writable.items() if kind.family == name]
    if not family:
        if name not in writable:
            raise ConfigError(f"--format {name} cannot be written", fix=f"use json, {', '.join(writable)}")
        return name

    in_use = _formats_in_use(family, folder)
    trained_on = [key for key in convention.format if key in (in_use or family)]
    if trained_on:
        return trained_on[0]
    if len(in_use) > 1:
        problem = f"its labels could be in any of the formats {', '.join(in_use)}"
        raise ConfigError(problem, path=folder, fix="give that one's name as --format")
    return (in_use or family)[0]


def _formats_in_use(family: list[str], folder: Path) -> list[str]:
    """Those that fit the folder's settings and its label files. It may have neither."""
    if not folder.is_dir():
        return []
    formats: dict[str, LabelFormat] = {name: LABEL_FORMATS.classes[name]() for name in family}
    stated = [name for name, label_format in formats.items() if label_format._is_stated_in(folder)]
    if stated:
        formats = {name: formats[name] for name in stated}

    agreed: list[str] = []
    for path in list_folder(folder)[:_EXAMINED_FILES]:
        fitting = _formats_of(path, formats)
        agreed = [name for name in fitting if name in agreed] or agreed or fitting
    return agreed or stated


def _formats_of(path: Path, formats: dict[str, LabelFormat]) -> list[str]:
    """Those in which the file has objects."""
    file = LabelFile(path, [path])
    fitting = []
    for name, label_format in formats.items():
        try:
            is_candidate = path.suffix.lower() in label_format.suffixes and recognising({name: label_format}, file)
            if is_candidate and len(read_as(name, label_format, file)[path].names):
                fitting.append(name)
        except DataError:  # the folder may hold anything
            continue
    return fitting
