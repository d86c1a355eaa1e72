"""The scans that a command is given, as sequences: the files of one folder, or the clouds of one recording."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pcdet.datasets.custom.layout import list_folder, scan_folders
from pcdet.errors import DataError
from pcdet.inference.writers import find_scans
from pcdet.io.ros.recordings import Recording, is_recording


class Scan(NamedTuple):
    """One scan of a sequence, which is not decoded yet.

    Attributes:
        number: Its position in the sequence, from 0.
        name: What its result is called.
        path: Its file, or its recording.
        message: In a recording, its ROS message.
        recorded_at: When that was recorded, in nanoseconds.
    """

    number: int
    name: str
    path: Path
    message: Any = None
    recorded_at: int = 0


class ScanSequence(NamedTuple):
    """Scans in the order of their time, as far as that is known.

    Attributes:
        paths: Each one's file or recording, under the name of its result.
        recording: The recording, if they are from one.
    """

    paths: Mapping[str, Path]
    recording: Recording | None = None

    def scans(self, wanted: Container[int] | None = None) -> Iterator[Scan]:
        """Yield all the scans, or those at the `wanted` positions. A recording is streamed."""
        names = list(self.paths)
        if wanted is None:
            wanted = range(len(names))
        if self.recording is None:
            yield from (Scan(number, name, self.paths[name]) for number, name in enumerate(names) if number in wanted)
            return
        for number, recorded_at, message in self.recording.messages(wanted):
            yield Scan(number, names[number], self.recording.path, message, recorded_at)


def find_sequences(paths: Sequence[Path], topic: str | None) -> list[ScanSequence]:
    """Group files, folders and recordings. No two scans get the same name.

    A recording's clouds are named by their numbers. Beside other scans they get a folder with the recording's name.

    Raises:
        DataError: If a path has no scans, or two scans cannot be told apart.
    """
    recordings = {path: recordings_at(path) for path in paths}
    by_folder: dict[Path, dict[str, Path]] = defaultdict(dict)
    for name, scan in find_scans([path for path in paths if not recordings[path]]).items():
        by_folder[scan.parent][name] = scan
    sequences = [ScanSequence(scans) for scans in by_folder.values()]

    bags = list(dict.fromkeys(bag for found in recordings.values() for bag in found))
    if topic is not None and not bags:
        raise DataError("--topic is for a ROS recording, and there is none", path=paths[0], fix="leave the flag out")
    taken = {name.partition("/")[0] for sequence in sequences for name in sequence.paths}
    for bag in bags:
        prefix = ""
        if by_folder or len(bags) > 1:
            if bag.stem in taken:
                raise DataError("another input has the same name", path=bag, fix="run them one after the other")
            taken.add(bag.stem)
            prefix = f"{bag.stem}/"
        recording = Recording(bag, topic)
        sequences.append(ScanSequence({f"{prefix}{number:06}": bag for number in range(len(recording))}, recording))
    return sequences


def recordings_at(path: Path) -> list[Path]:
    """The path if it is a recording, or else the recordings in a folder that has no scans."""
    if is_recording(path):
        return [path]
    if not path.is_dir():
        return []
    inside = [entry for entry in list_folder(path) if is_recording(entry)]
    if inside and not any(scan_folders(path)):
        return inside
    return []
