"""Reads one label file in each format that it could be in."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.datasets.label_formats.base import LabelFile, LabelFormat
from pcdet.errors import DataError
from pcdet.io.documents import expecting
from pcdet.io.labels.boxes import Labels, as_labels
from pcdet.structures.geometry import wrap_angle

_SAME = 1e-3  # metres or radians


class FileReadings(NamedTuple):
    """What a label file says.

    Attributes:
        by_format: Under each format that it could be in, the labels of each of its scans. There is at least one.
        looks_like: The formats that it seems to have, if the config overrules those.
    """

    by_format: dict[str, dict[Path, Labels]]
    looks_like: Sequence[str] = ()


def read_file(file: LabelFile, formats: Mapping[str, LabelFormat], chosen: Sequence[str]) -> FileReadings:
    """Read a file.

    Args:
        file: The file.
        formats: Those that would look for a file in its place.
        chosen: The names of those that the config states, if any.

    Raises:
        DataError: If it cannot be read in any of them.
    """
    recognised = recognising(formats, file)
    candidates = recognised
    if chosen:
        candidates = [name for name in chosen if name in recognised] or [name for name in chosen if name in formats]
    if not candidates:
        raise _unknown_format(file.path, recognised, chosen)

    by_format = {}
    errors = []
    for name in candidates:
        try:
            by_format[name] = read_as(name, formats[name], file)
        except DataError as error:
            errors.append(error)
    if not by_format:
        raise errors[0]
    if candidates[0] in recognised:
        return FileReadings(by_format)
    return FileReadings(by_format, looks_like=recognised)


def recognising(formats: Mapping[str, LabelFormat], file: LabelFile) -> list[str]:
    """The names of the formats that the file could be in."""
    names = []
    for name, label_format in formats.items():
        try:
            if label_format.recognises(file):
                names.append(name)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):  # it is not built like that format
            continue
    return names


def read_as(name: str, label_format: LabelFormat, file: LabelFile) -> dict[Path, Labels]:
    """The checked labels of each of the file's scans that it labels."""
    # What is not finite is refused afterwards.
    with expecting(f"a label file in the format {name}", file.path), np.errstate(all="ignore"):
        return {scan: as_labels(labels, file.path) for scan, labels in label_format.read_recording(file).items()}


def are_alike(one: Labels, other: Labels) -> bool:
    """Whether two readings give the same boxes."""
    if one.boxes.shape != other.boxes.shape:
        return False
    differences = one.boxes - other.boxes
    differences[:, 6] = wrap_angle(differences[:, 6])
    return bool((np.abs(differences) <= _SAME).all())


def _unknown_format(path: Path, recognised: Sequence[str], chosen: Sequence[str]) -> DataError:
    if recognised:
        problem = f"the file looks like {' or '.join(recognised)}, but LABELS.FORMAT is {', '.join(chosen)}"
        return DataError(problem, path=path, fix="convert the file, or run `pcdet init` again")
    fix = "export it in one of those in docs/label-formats.md, or register a reader as that page shows"
    return DataError("the file is in no label format that pcdet knows", path=path, fix=fix)
