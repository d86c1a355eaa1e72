"""The database of ground-truth sampling: the labelled objects of a split, each with the points in its box."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.datasets.box_points import box_masks
from pcdet.datasets.cache.parallel import in_parallel
from pcdet.datasets.cache.store import prepared, read_arrays, write_arrays
from pcdet.datasets.scene import Scene, finite_points
from pcdet.errors import DataError
from pcdet.structures.geometry import Array

MARGIN = 0.01  # metres around a box, in x and y, that count as inside it
RESTORE_DATABASE = "restore the database, or move it away so that pcdet prepares a new one"
_POINTS_FILE = "points.bin"
_VALUE_TYPE = np.dtype("<f4")


@dataclass(frozen=True)
class ObjectDatabase:
    """N objects. Their points stay on disk, as float32 rows relative to the centre of the box.

    Attributes:
        names: `[N]` class names.
        boxes: float32 `[N, 7 or 9]`, where each object stood in its frame.
        difficulties: `[N]` KITTI's levels, or 0 for data without any.
        counts: `[N]` the number of each object's points.
        starts: `[N]` the row of each object's first point in its file.
        file_numbers: `[N]` the position of each object's file in `files`.
        files: The paths of the files of points, as bytes in UTF-8.
        columns: The number of values for each point.
    """

    names: Array
    boxes: Array
    difficulties: Array
    counts: Array
    starts: Array
    file_numbers: Array
    files: Array
    columns: int

    @classmethod
    def concatenate(cls, parts: Sequence["ObjectDatabase"]) -> "ObjectDatabase":
        """Join one or more databases whose points have the same columns."""
        if len(parts) == 1:
            return parts[0]
        file_numbers = []
        earlier_files = 0
        for part in parts:
            file_numbers.append(part.file_numbers + earlier_files)
            earlier_files += len(part.files)
        return cls(
            names=np.concatenate([part.names for part in parts]),
            boxes=np.concatenate([part.boxes for part in parts]),
            difficulties=np.concatenate([part.difficulties for part in parts]),
            counts=np.concatenate([part.counts for part in parts]),
            starts=np.concatenate([part.starts for part in parts]),
            file_numbers=np.concatenate(file_numbers),
            files=np.concatenate([part.files for part in parts]),
            columns=parts[0].columns,
        )

    def points(self, rows: Array, centres: Array) -> Array:
        """Read the points of some objects, and put them in place.

        Args:
            rows: `[K]` the objects.
            centres: `[K, 3]` where the centres of their boxes go, in metres.

        Returns:
            float32 `[P, columns]`: the finite points, object after object.

        Raises:
            DataError: If a file is missing or too short.
        """
        points = np.concatenate([self._read_object(row) for row in rows])
        points[:, :3] += centres.repeat(self.counts[rows], axis=0)
        return finite_points(points)

    def _read_object(self, row: int) -> Array:
        path = os.fsdecode(self.files[self.file_numbers[row]])
        count = int(self.counts[row])
        point_bytes = _VALUE_TYPE.itemsize * self.columns
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123  (a Path for each object would cost as much)
                file.seek(point_bytes * int(self.starts[row]))
                content = file.read(point_bytes * count)
            return np.frombuffer(content, _VALUE_TYPE).reshape(count, self.columns)
        except (OSError, ValueError) as error:
            problem = "an object's points are missing or cut off"
            raise DataError(problem, path=Path(path), fix=RESTORE_DATABASE) from error


class _Object(NamedTuple):
    """One entry on its way to the disk."""

    name: str
    box: Array
    difficulty: int
    points: Array


_MapFrames = Callable[[Callable[[int], list[_Object]], Sequence[int], str], Iterable[list[_Object]]]


def cut_out_objects(scene: Scene) -> list[Array]:
    """Return the points in each of a scene's boxes, relative to the centre of the box."""
    objects = [scene.points[mask] for mask in box_masks(scene.points, scene.boxes, MARGIN)]
    for points, box in zip(objects, scene.boxes, strict=True):
        points[:, :3] -= box[:3]
    return objects


def collect_objects(
    folder: Path,
    frame_count: int,
    read: Callable[[int], tuple[Scene, Array | None]],
    map_frames: _MapFrames = in_parallel,
) -> None:
    """Write a database with the objects of all frames.

    An unreadable scan gives no objects. Whoever loads that frame reports it.

    Args:
        folder: An empty folder.
        frame_count: The number of frames.
        read: Gives a frame's scene, and the difficulties `[M]` of its objects or None.
        map_frames: Runs a function over the frames, as `in_parallel` does.
    """

    def objects_of(index: int) -> list[_Object]:
        try:
            scene, difficulties = read(index)
        except DataError:
            return []
        if difficulties is None:
            difficulties = np.zeros(len(scene.boxes), int)
        finite = Scene(scene.frame_id, finite_points(scene.points), scene.boxes, scene.names)
        entries = zip(scene.names, scene.boxes, difficulties, cut_out_objects(finite), strict=True)
        return [_Object(*entry) for entry in entries]

    frames = map_frames(objects_of, range(frame_count), "Collecting objects")
    _write_objects(folder, itertools.chain.from_iterable(frames))


def _write_objects(folder: Path, objects: Iterable[_Object]) -> None:
    """The points stream to one file, since those of a whole data set need not fit in memory."""
    names = []
    boxes = []
    difficulties = []
    counts = []
    with (folder / _POINTS_FILE).open("wb") as file:
        for entry in objects:
            file.write(entry.points.astype(_VALUE_TYPE).tobytes())
            names.append(entry.name)
            boxes.append(entry.box)
            difficulties.append(entry.difficulty)
            counts.append(len(entry.points))
    write_arrays(
        folder,
        names=np.array(names, str),
        boxes=stack_boxes(boxes),
        difficulties=np.array(difficulties, np.int64),
        counts=np.array(counts, np.int64),
        starts=np.cumsum([0, *counts])[:-1],
        file_numbers=np.zeros(len(counts), np.int32),
    )


def stack_boxes(boxes: Sequence[Array]) -> Array:
    """Stack single boxes to float32 `[N, 7 or 9]`. No boxes give `[0, 9]`, which can be cut to either width."""
    if not boxes:
        return np.zeros((0, 9), np.float32)
    return np.array(boxes, np.float32)


def read_database(folder: Path, columns: int) -> ObjectDatabase:
    """Open what `collect_objects` wrote.

    Args:
        folder: The database's folder.
        columns: The number of values for each point.

    Raises:
        DataError: If a file is damaged, or the points have another number of columns.
    """
    arrays = read_arrays(folder, ObjectDatabase, without=("files", "columns"))
    points_file = str(folder / _POINTS_FILE)
    check_points_file(points_file, arrays["counts"].sum(), columns, listed_in=folder)
    return ObjectDatabase(**arrays, files=np.array([os.fsencode(points_file)]), columns=columns)


def joined_database(root: Path, name: str, folders: Sequence[Path], columns: int) -> ObjectDatabase:
    """Open the databases in some folders as one. Their index is joined once, so that loader workers can share it.

    Args:
        root: The data set's folder.
        name: The name of the prepared index.
        folders: What `collect_objects` wrote. The points stay there.
        columns: The number of values for each point.
    """

    def make(target: Path) -> None:
        joined = ObjectDatabase.concatenate([read_database(folder, columns) for folder in folders])
        write_arrays(target, **{field: values for field, values in vars(joined).items() if field != "columns"})

    index = prepared(root, name, [str(folder) for folder in folders], (), make)
    return ObjectDatabase(**read_arrays(index, ObjectDatabase, without=("columns",)), columns=columns)


def check_points_file(file: str, point_count: int, columns: int, listed_in: Path) -> None:
    """Raise a `DataError` unless a file has the size that the database `listed_in` expects of it."""
    try:
        size = os.stat(file).st_size  # noqa: PTH116  (a Path for each of a million objects takes seconds)
    except (OSError, ValueError):
        found = "it is missing"
    else:
        if size == _VALUE_TYPE.itemsize * columns * point_count:
            return
        found = f"it has {size:,} bytes"
    problem = f"the file should hold {point_count:,} points of {columns} float32 values, but {found}"
    fix = f"restore it, or move {listed_in} away so that pcdet prepares a new database"
    raise DataError(problem, path=Path(file), fix=fix)
