"""`LabelFormat`, which finds, recognises and reads one kind of label file, and the registry of those."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar
from xml.etree.ElementTree import Element

from pcdet.config.registry import Registry
from pcdet.datasets.kitti.camera import KittiCamera
from pcdet.io.documents import read_json, read_xml
from pcdet.io.labels.boxes import Label
from pcdet.io.pickles import read_pickle

FormatClass = TypeVar("FormatClass", bound="type[LabelFormat]")
JsonObject = dict[str, Any]


@dataclass(frozen=True)
class LabelFile:
    """A label file, which is parsed once however many formats look at it. A malformed one raises a `DataError`.

    Attributes:
        path: The file.
        scans: The scans that it belongs to, in natural order: one, or all of a recording.
    """

    path: Path
    scans: Sequence[Path]

    @cached_property
    def json(self) -> Any:
        """Its content, if it is JSON."""
        return read_json(self.path)

    @cached_property
    def xml(self) -> Element:
        """Its root element, if it is XML."""
        return read_xml(self.path)

    @cached_property
    def pickle(self) -> Any:
        """Its content, if it is a pickle of plain values and arrays."""
        return read_pickle(self.path)


class ScanFolder(NamedTuple):
    """A folder of scans, with the places where its labels may be.

    Attributes:
        path: The folder.
        scans: Its scans, in natural order.
        ancestors: The folder, its parent and its grandparent, as far as they are within the data set.
        label_folders: The folders in or beside it that are named like `labels` or `ann`.
    """

    path: Path
    scans: Sequence[Path]
    ancestors: Sequence[Path]
    label_folders: Sequence[Path]

    def file_above(self, name: str) -> dict[Path, Path]:
        """Look for a file that labels all the scans.

        Args:
            name: Its path from one of the `ancestors`.

        Returns:
            The nearest such file, under each scan. Nothing, if there is none.
        """
        for folder in self.ancestors:
            if (folder / name).is_file():
                return dict.fromkeys(self.scans, folder / name)
        return {}


class LabelFormat(ABC):
    """One way in which a tool stores boxes. Register a subclass, and `pcdet init` and `CustomDataset` read it.

    For a file for each scan, set `suffixes`, and implement `recognises` and `read`. For one file for a whole recording,
    implement `find` and `read_recording` in place of `suffixes` and `read`.

    A reader may take its file to be well formed: a `KeyError`, `ValueError` or the like becomes an error that names the
    file. Its labels are checked, too.

    Attributes:
        suffixes: Those of the files that are named like their scans, in lower case.
        family: The name under which `pcdet predict --format` picks, among one tool's formats, the one in use.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    family: ClassVar[str] = ""
    _writes_track_ids: ClassVar[bool] = True

    def find(self, folder: ScanFolder) -> Mapping[Path, Path]:
        """Look for label files that `suffixes` does not lead to.

        Args:
            folder: Some scans, and the folders around them.

        Returns:
            The label file of each scan that has one.
        """
        return {}

    @abstractmethod
    def recognises(self, file: LabelFile) -> bool:
        """Tell whether a file could be in this format. Where several formats could be, `pcdet init` tries each.

        Args:
            file: One that has a suffix of `suffixes`, or that `find` gave.
        """

    def read(self, file: LabelFile) -> Iterable[Label]:
        """Read the file of one scan.

        Args:
            file: The file.

        Returns:
            Its objects.
        """
        raise NotImplementedError(f"{type(self).__name__} implements neither read nor read_recording")

    def read_recording(self, file: LabelFile) -> Mapping[Path, Iterable[Label]]:
        """Read a file that labels several scans.

        Args:
            file: The file.

        Returns:
            The objects in each of `file.scans`. A scan that is left out counts as unlabelled.
        """
        return {scan: self.read(file) for scan in file.scans}

    def write(self, labels: Sequence[Label], file: LabelFile) -> str:
        """Spell one scan's objects, for `pcdet predict --format`. A format need not implement this.

        Args:
            labels: The objects.
            file: Where they will go. It may not exist.

        Returns:
            The file's text.
        """
        raise NotImplementedError

    def file_name(self, scan: Path, stem: str) -> str:
        """Name the file for `write`.

        Args:
            scan: The scan.
            stem: Its name without the suffix.

        Returns:
            The name that the tool looks for.
        """
        return stem + self.suffixes[0]

    def _is_stated_in(self, folder: Path) -> bool:
        """Whether the tool's settings in a folder of labels call for this format."""
        return False

    def _camera(self, file: LabelFile) -> KittiCamera | None:
        """The camera whose view may be all that is labelled."""
        return None


LABEL_FORMATS: Registry[LabelFormat] = Registry("label format")


def register_label_format(name: str) -> Callable[[FormatClass], FormatClass]:
    """Make a subclass of `LabelFormat` available.

    Args:
        name: What `DATA_CONFIG.LABELS.FORMAT`, `pcdet init --label_format` and `pcdet predict --format` call it.

    Returns:
        A class decorator, which raises a `ConfigError` if the name is taken.
    """
    return LABEL_FORMATS.register(name)


def text_of(value: object) -> str:
    """A class name or a track id from JSON, where it may be a number or null."""
    if value is None:
        return ""
    return str(value)


def read_xyz(vector: JsonObject) -> list[float]:
    """The numbers of `{"x": ..., "y": ..., "z": ...}`."""
    return [float(vector[axis]) for axis in "xyz"]


def xyz(x: float, y: float, z: float) -> JsonObject:
    """The inverse of `read_xyz`."""
    return {"x": x, "y": y, "z": z}


def json_text(content: object) -> str:
    """The text of a JSON label file."""
    return json.dumps(content, indent=1, ensure_ascii=False) + "\n"
