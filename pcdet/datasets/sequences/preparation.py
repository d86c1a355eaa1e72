"""Prepares the index of a split from its recordings. One that is damaged or missing is left out, and named."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pcdet.console import log, track
from pcdet.datasets.cache.store import prepared
from pcdet.datasets.sequences.infos import RecordedFrame, SequenceInfos
from pcdet.errors import DataError, first_few, raise_together
from pcdet.io.documents import expecting
from pcdet.io.pickles import read_pickle
from pcdet.io.rows import read_rows


def prepared_infos(
    root: Path,
    split: str,
    names: Sequence[str],
    files: Iterable[Path],
    read: Callable[[str], SequenceInfos],
    recipe: object = None,
) -> SequenceInfos:
    """Open the index of a split, and prepare it first if need be.

    Args:
        root: The data set's folder.
        split: The split's name.
        names: Its recordings.
        files: What the index is made from. It is made again when one of these changes or appears.
        read: Gives the index of one recording, or raises a `DataError`.
        recipe: Whatever else the index depends on.

    Raises:
        DataError: If no recording can be read.
    """

    def attempt(name: str) -> SequenceInfos | DataError:
        try:
            return read(name)
        except DataError as error:
            return error

    def make(target: Path) -> None:
        # This is Python's own work, which threads would slow down.
        results = list(track(map(attempt, names), f"Indexing {split}", len(names)))
        parts = [result for result in results if isinstance(result, SequenceInfos)]
        errors = [result for result in results if isinstance(result, DataError)]
        if not parts:
            raise_together(errors)
        for error in errors:
            log.warning(str(error))
        SequenceInfos.concatenate(parts).write(target)

    if not names:
        fix = "unpack the download as data/README.md shows, or correct DATA_PATH"
        raise DataError(f"no recording of the split {split} was found", path=root, fix=fix)
    infos = SequenceInfos.read(prepared(root, f"infos_{split}", [list(names), recipe], files, make))
    present = set(infos.recordings.tolist())
    absent = [name for name in names if name not in present]
    if absent:
        log.warning(
            f"{split}: {len(absent)} of {len(names)} recordings are missing or damaged. They are left out, so no score "
            f"is that of the whole split: {first_few(absent, 5)}"
        )
    return infos


def listed_recordings(root: Path, split: str) -> list[str] | None:
    """The lines of `ImageSets/<split>.txt`, or None if there is no such file."""
    path = root / "ImageSets" / f"{split}.txt"
    if not path.is_file():
        return None
    return read_recording_list(path)


def read_recording_list(path: Path) -> list[str]:
    """Read a list with one name on each line. A repeated one counts once."""
    names = []
    for row in read_rows(path):
        if len(row.fields) > 1 or Path(row.fields[0]).name != row.fields[0] or "\0" in row.fields[0]:
            raise row.error("the line is not the name of a recording", "write one on each line, without its folder")
        names.append(row.fields[0])
    return list(dict.fromkeys(names))


def prepared_from_pickles(
    root: Path, paths: Sequence[Path], recordings_of: Callable[[Any], Mapping[str, Sequence[RecordedFrame]]]
) -> SequenceInfos:
    """Open OpenPCDet's info files as one index. They are converted once, since unpickling them takes long.

    Args:
        root: The data set's folder.
        paths: The files.
        recordings_of: Gives the frames of each recording in one file's content.

    Raises:
        DataError: If a file holds something else.
    """

    def make(target: Path) -> None:
        parts = []
        for path in paths:
            content = read_pickle(path)
            with expecting("an info file of OpenPCDet", path, fix="move it away, so that pcdet reads the download"):
                recordings = recordings_of(content)
                if not recordings:
                    raise ValueError("it has no frames")
                parts += [SequenceInfos.of_recording(name, frames) for name, frames in recordings.items()]
        SequenceInfos.concatenate(parts).write(target)

    return SequenceInfos.read(prepared(root, paths[0].stem, [path.name for path in paths], paths, make))
