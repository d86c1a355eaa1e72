"""Reads all labels of a user's folder."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pcdet.console import log
from pcdet.datasets.cache.parallel import read_all
from pcdet.datasets.custom.earlier_readings import EarlierReading, earlier_reading
from pcdet.datasets.custom.label_files import LabelFinder
from pcdet.datasets.custom.layout import FrameFiles, find_frames
from pcdet.datasets.custom.readings import are_alike, read_file
from pcdet.datasets.kitti.camera import KittiCamera
from pcdet.datasets.label_formats.base import LABEL_FORMATS, LabelFile
from pcdet.errors import DataError, counted
from pcdet.io.labels.boxes import Labels


class Frame(NamedTuple):
    """A frame with its labels as they are stored.

    Attributes:
        frame_id: The scan's name, after that of its recording if there are several.
        scan: Its file of points.
        label_file: The file that its labels come from, or None.
        readings: Its labels under each format that the file could be in. The first is used. An unlabelled frame has
            none.
        camera: Its calibration, in the KITTI layout.
        looks_like: The formats that the file seems to have, if the config overrules those.
        earlier: How pcdet 0.1 read the file, if it could, and no format is stated.
    """

    frame_id: str
    scan: Path
    label_file: Path | None
    readings: Mapping[str, Labels]
    camera: KittiCamera | None = None
    looks_like: Sequence[str] = ()
    earlier: EarlierReading | None = None

    @property
    def labels(self) -> Labels | None:
        """Its boxes and names in the file's convention, or None if it is unlabelled."""
        return next(iter(self.readings.values()), None)

    @property
    def has_objects(self) -> bool:
        """Whether it is labelled, and not as empty."""
        return any(len(labels.names) for labels in self.readings.values())

    @property
    def is_ambiguous(self) -> bool:
        """Whether its boxes depend on which format the file is in."""
        readings = list(self.readings.values())
        return not all(are_alike(readings[0], other) for other in readings[1:])

    def narrowed_to(self, formats: Collection[str]) -> "Frame":
        """Drop its readings in other formats, unless none would be left."""
        kept = {name: labels for name, labels in self.readings.items() if name in formats}
        return self._replace(readings=kept or self.readings)


@dataclass(frozen=True)
class Project:
    """A user's folder, as a labelling tool left it.

    Attributes:
        root: The folder.
        frames: All its frames, in natural order.
        rival_folders: Folders that have different labels for the same scans. The first is the one that was read.
    """

    root: Path
    frames: list[Frame]
    rival_folders: Sequence[Path] = ()

    @property
    def labelled(self) -> list[Frame]:
        """The frames that have labels, even if those are empty."""
        return [frame for frame in self.frames if frame.readings]

    @property
    def formats(self) -> list[str]:
        """Those that the files with objects could be in, the commonest first."""
        counts = Counter(name for frame in self.frames if frame.has_objects for name in frame.readings)
        return [name for name, _ in counts.most_common()]

    @property
    def doubts(self) -> list[DataError]:
        """What the files leave open."""
        doubts = []
        if self.rival_folders:
            problem = f"{_names(self.rival_folders)} have different labels for the same scans, and the first is read"
            fix = "name one as DATA_CONFIG.LABELS.FOLDER"
            doubts.append(DataError(problem, path=self.rival_folders[0].parent, fix=fix))
        ambiguous = next((frame for frame in self.frames if frame.is_ambiguous), None)
        if ambiguous is not None:
            problem = f"the labels could be {' or '.join(ambiguous.readings)}, and are read as the first"
            fix = "run `pcdet init`, which compares them with the points; or name one as DATA_CONFIG.LABELS.FORMAT"
            doubts.append(DataError(problem, path=ambiguous.label_file, fix=fix))
        return doubts

    def with_frames(self, frames: list[Frame]) -> "Project":
        """The same folder, with other readings of its frames."""
        return dataclasses.replace(self, frames=frames)


def read_project(root: Path, formats: Sequence[str] = (), label_folder: str | None = None) -> Project:
    """Find the frames under a folder, and read their labels. No scan is read.

    Args:
        root: The folder.
        formats: The label formats to read. By default, each file is read as what it looks like.
        label_folder: The name of the folder of labels. By default any with a usual name.

    Raises:
        DataError: If there is no scan, or label files are malformed.
        ConfigError: If a format is unknown.
    """
    for name in formats:
        LABEL_FORMATS.lookup(name, "LABELS.FORMAT")
    finder = LabelFinder({name: kind() for name, kind in LABEL_FORMATS.classes.items()}, formats, label_folder)
    found = find_frames(root, finder)

    by_id = {files.frame_id: Frame(*files, readings={}) for files in found}
    groups: dict[Path, list[FrameFiles]] = defaultdict(list)  # a file with a whole recording's labels is read once
    for files in found:
        if files.label_file is not None:
            groups[files.label_file].append(files)
    for frames in read_all(
        lambda path: _read_group(path, groups[path], finder, formats), list(groups), "Reading labels"
    ):
        by_id |= {frame.frame_id: frame for frame in frames}

    frames = _like_their_neighbours(list(by_id.values()))
    _warn_of_overruled_formats(frames)
    rivals = next(([path.parent, *finder.rival_folders[path]] for path in groups if path in finder.rival_folders), [])
    return Project(root, frames, rivals)


def read_label_files(root: Path, files: Mapping[str, Path]) -> Project:
    """Read files that each label one frame, by the frames' names, where the scans are not at hand."""
    finder = LabelFinder({name: kind() for name, kind in LABEL_FORMATS.classes.items()}, (), None)
    frames = []
    for name, path in files.items():
        frames += _read_group(path, [FrameFiles(name, path.with_suffix(".absent"), path)], finder, ())
    return Project(root, _like_their_neighbours(frames))


def _read_group(path: Path, group: list[FrameFiles], finder: LabelFinder, chosen: Sequence[str]) -> list[Frame]:
    """Read the label file that these frames share."""
    file = LabelFile(path, [files.scan for files in group])
    formats = finder.formats_for(path)
    by_format, looks_like = read_file(file, formats, chosen)
    names = list(by_format)
    camera = formats[names[0]]._camera(file)

    earlier = None
    if not chosen:
        earlier = earlier_reading(file, names[0], camera)
    if earlier is not None:  # where the file leaves it open, a config from then keeps its meaning
        names.sort(key=lambda name: name != earlier.format)

    frames = []
    for files in group:
        readings = {name: by_format[name][files.scan] for name in names if files.scan in by_format[name]}
        frames.append(Frame(*files, readings, camera, looks_like, earlier))
    return frames


def _like_their_neighbours(frames: list[Frame]) -> list[Frame]:
    """Of a file's possible formats, keep those that most files in its folder could have too.

    So one angle of 90 shows that all of a folder's are in degrees, and an empty file counts as what the others are.
    """
    votes: dict[Path, Counter[str]] = defaultdict(Counter)
    for frame in frames:
        if frame.label_file is not None:
            votes[frame.label_file.parent].update(frame.readings.keys())

    narrowed = []
    for frame in frames:
        if frame.label_file is None or len(frame.readings) < 2:
            narrowed.append(frame)
            continue
        counts = votes[frame.label_file.parent]
        most = max(counts[name] for name in frame.readings)
        narrowed.append(frame.narrowed_to([name for name in frame.readings if counts[name] == most]))
    return narrowed


def _warn_of_overruled_formats(frames: list[Frame]) -> None:
    overruled = [frame for frame in frames if frame.looks_like and frame.has_objects]
    if overruled:
        first = overruled[0]
        log.warning(
            f"{first.label_file}: the labels of {counted(len(overruled), 'scan')} look like "
            f"{' or '.join(first.looks_like)}, but are read as {next(iter(first.readings))}, which is the stated format"
        )


def _names(folders: Sequence[Path]) -> str:
    return " and ".join(folder.name for folder in folders)
