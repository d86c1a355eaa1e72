"""Finds a split's segments, in whichever forms a folder has them, and prepares those that are still raw."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from pcdet.datasets.cache.store import Part, existing_parts, prepared_parts
from pcdet.datasets.sequences.infos import RecordedFrame, SequenceInfos
from pcdet.datasets.sequences.preparation import listed_recordings, prepared_infos
from pcdet.datasets.waymo.openpcdet_infos import read_openpcdet_segment
from pcdet.datasets.waymo.parquet import COMPONENTS, component_file, convert_parquet
from pcdet.datasets.waymo.tfrecord import convert_tfrecord
from pcdet.errors import DataError

_FOLDERS = {"train": "training", "val": "validation", "test": "testing"}
_NAME = re.compile(
    r"(?:\w*?(training|validation|testing)_)?(?:segment-)?(.+?)(?:_with_camera_labels)?(?:\.tfrecord|\.parquet)?"
)


class Segments(NamedTuple):
    """A split.

    Attributes:
        infos: Its index, in which a recording's name is its segment's context name.
        folders: Where each segment's points are, by that name.
    """

    infos: SequenceInfos
    folders: dict[str, Path]


def context_name(file_name: str) -> str:
    """Downloads and lists spell `segment-<context name>_with_camera_labels.tfrecord` in several ways."""
    match = _NAME.fullmatch(file_name)
    if match is None:
        return file_name
    return match[2]


def open_segments(root: Path, split: str, processed_tag: str) -> Segments:
    """Open a split. What OpenPCDet has prepared of it is used, and the rest is converted once.

    Args:
        root: The data set's folder.
        split: One that has a list in `ImageSets/`, or else a folder.
        processed_tag: The folder of OpenPCDet's files.

    Raises:
        DataError: If no segment can be read.
    """
    raw = _raw_files(root, split)
    group = f"segments_{split}"
    converted = existing_parts(root, group)  # the raw files may have been deleted since
    listed = listed_recordings(root, split)
    if listed is None:
        names = sorted({name for name, path in raw.items() if _is_of_split(path, split)} | converted.keys())
    else:
        names = list(dict.fromkeys(map(context_name, listed)))

    info_files = _openpcdet_files(root / processed_tag)
    outcomes: dict[str, Path | DataError] = {name: converted[name] for name in names if name in converted}
    to_convert = [name for name in names if name in raw and name not in info_files]
    parts = [_conversion(name, raw[name], split) for name in to_convert]
    outcomes |= zip(to_convert, prepared_parts(root, group, parts, f"Converting {split}", replace=True), strict=True)
    outcomes |= {name: info_files[name].parent for name in names if name in info_files}
    folders = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Path)}

    def read(name: str) -> SequenceInfos:
        if name in info_files:
            return _packed(name, read_openpcdet_segment(info_files[name]), split)
        outcome = outcomes.get(name) or DataError(f"the segment {name} is missing", path=root, fix="download it")
        if isinstance(outcome, DataError):
            raise outcome
        return SequenceInfos.read(outcome)

    used_files = [info_files[name] for name in names if name in info_files]
    recipe = sorted(folder.name for folder in folders.values())
    return Segments(prepared_infos(root, split, names, used_files, read, recipe), folders)


def _raw_files(root: Path, split: str) -> dict[str, Path]:
    """By context name: TFRecords, and else the Parquet tables of range images."""
    split_folder = _FOLDERS.get(split, split)
    places = [root, root / "raw_data"]
    places += [place / name for place in places for name in dict.fromkeys([*_FOLDERS.values(), split_folder])]
    files = [path for place in places for path in place.glob("lidar/*.parquet")]
    files += [path for place in places for path in place.glob("*.tfrecord")]
    return {context_name(path.name): path for path in files if not path.name.startswith(".")}


def _is_of_split(path: Path, split: str) -> bool:
    """The download says so by a file's folder, or by the start of its name."""
    folder = path.parent
    if path.suffix == ".parquet":
        folder = folder.parent
    match = _NAME.fullmatch(path.name)
    return _FOLDERS.get(split, split) in (folder.name, match and match[1])


def _openpcdet_files(folder: Path) -> dict[str, Path]:
    """Each segment's info file, which OpenPCDet writes after its points."""
    if not folder.is_dir():
        return {}
    files = [segment / f"{segment.name}.pkl" for segment in folder.iterdir()]
    return {context_name(path.stem): path for path in files if path.is_file()}


def _conversion(name: str, path: Path, split: str) -> Part:
    """It depends on the files' sizes but not on their times, so that copying the data does not start it again."""
    files = [path]
    convert: Callable[[Path, Path], tuple[str, list[RecordedFrame]]] = convert_tfrecord
    if path.suffix == ".parquet":
        files = [component_file(path, component) for component in COMPONENTS]
        convert = convert_parquet

    def make(target: Path) -> None:
        _packed(name, convert(path, target), split).write(target)

    return Part(name, [file.stat().st_size for file in files if file.is_file()], make)


def _packed(name: str, segment: tuple[str, Sequence[RecordedFrame]], split: str) -> SequenceInfos:
    """In the test split, a segment without objects is unlabelled and not empty."""
    stored_name, frames = segment
    if split.startswith("test") and not any(frame.objects for frame in frames):
        frames = [frame._replace(objects=None) for frame in frames]
    return SequenceInfos.of_recording(name, frames, official_name=stored_name)
