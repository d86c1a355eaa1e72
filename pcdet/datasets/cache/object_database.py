"""Labelled objects with their points, for pasting."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcdet.datasets.box_points import box_masks
from pcdet.datasets.cache.parallel import in_parallel
from pcdet.datasets.cache.store import prepared, read_arrays, write_arrays
from pcdet.datasets.scene import Scene, finite_points
from pcdet.errors import DataError
from pcdet.io.pickles import read_pickle
from pcdet.structures.geometry import Array

MARGIN = 0.01  # metres around a box, in x and y, that count as inside it
_POINTS_FILE = "points.bin"
_FIX = "restore the database, or move it away so that pcdet prepares a new one"
_Object = tuple[str, Array, int, Array]  # name, box, difficulty, points


@dataclass(frozen=True)
class ObjectDatabase:
    """The points stay on disk, as float32 rows relative to the box centre."""

    names: Array  # [N] str
    boxes: Array  # [N, 7 or 9] float32
    difficulties: Array  # [N] int
    counts: Array  # [N] int: points
    starts: Array  # [N] int: the first row in its file
    file_numbers: Array  # [N] int
    files: Array  # bytes: paths in UTF-8
    columns: int

    @classmethod
    def concatenate(cls, parts: Sequence["ObjectDatabase"]) -> "ObjectDatabase":
        if len(parts) == 1:
            return parts[0]
        keys = "names", "boxes", "difficulties", "counts", "starts", "files"
        earlier = np.cumsum([0, *(len(part.files) for part in parts[:-1])])
        return cls(
            **{key: np.concatenate([getattr(part, key) for part in parts]) for key in keys},
            file_numbers=np.concatenate([part.file_numbers + n for part, n in zip(parts, earlier, strict=True)]),
            columns=parts[0].columns,
        )

    def points(self, rows: Array, centres: Array) -> Array:
        """The points of these objects, placed at `centres: [len(rows), 3]`."""
        points = np.concatenate([self._read(row) for row in rows])
        points[:, :3] += centres.repeat(self.counts[rows], axis=0)
        return finite_points(points)

    def _read(self, row: int) -> Array:
        path, count = self.files[self.file_numbers[row]].decode(), int(self.counts[row])
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123  (a Path for each object would cost as much)
                file.seek(4 * self.columns * int(self.starts[row]))
                return np.frombuffer(file.read(4 * self.columns * count), "<f4").reshape(count, self.columns)
        except (OSError, ValueError) as error:
            raise DataError("an object's points are missing or cut off", path=Path(path), fix=_FIX) from error


def cut_out_objects(scene: Scene) -> list[Array]:
    """The points in each box, relative to its centre."""
    objects = [scene.points[mask] for mask in box_masks(scene.points, scene.boxes, MARGIN)]
    for points, box in zip(objects, scene.boxes, strict=True):
        points[:, :3] -= box[:3]
    return objects


def collect_objects(
    folder: Path,
    frames: int,
    read: Callable[[int], tuple[Scene, Array | None]],
    map_frames: Callable[..., Iterable[list[_Object]]] = in_parallel,
) -> None:
    """Fill `folder` from each frame's scene, and its objects' difficulties if it has any.

    An unreadable scan gives no objects. Whoever loads that frame reports it.
    """

    def cut_out(index: int) -> list[_Object]:
        try:
            scene, difficulties = read(index)
        except DataError:
            return []
        levels = np.zeros(len(scene.boxes), int) if difficulties is None else difficulties
        clouds = cut_out_objects(scene.replace(points=finite_points(scene.points)))
        return list(zip(scene.names, scene.boxes, levels, clouds, strict=True))

    _write(folder, (own for frame in map_frames(cut_out, range(frames), "Collecting objects") for own in frame))


def _write(folder: Path, objects: Iterable[_Object]) -> None:
    """The points stream to disk."""
    names, boxes, difficulties, counts = [], [], [], []
    with (folder / _POINTS_FILE).open("wb") as file:
        for name, box, difficulty, points in objects:
            file.write(points.astype("<f4").tobytes())
            names.append(name)
            boxes.append(box)
            difficulties.append(difficulty)
            counts.append(len(points))
    write_arrays(
        folder,
        names=np.array(names, str),
        boxes=np.array(boxes or np.zeros((0, 9)), np.float32),
        difficulties=np.array(difficulties, np.int64),
        counts=np.array(counts, np.int64),
        starts=np.cumsum([0, *counts])[:-1],
        file_numbers=np.zeros(len(counts), np.int32),
    )


def read_database(folder: Path, columns: int) -> ObjectDatabase:
    arrays, path = read_arrays(folder, ObjectDatabase, but=("files", "columns")), folder / _POINTS_FILE
    _check_size(str(path), arrays["counts"].sum(), columns, folder)
    return ObjectDatabase(**arrays, files=np.array([str(path).encode()]), columns=columns)


def read_openpcdet_database(path: Path, root: Path, columns: int) -> ObjectDatabase:
    """A `*_dbinfos_*.pkl` file, whose entries name one file of points each, relative to `root`."""

    def convert(target: Path) -> None:
        content = read_pickle(path)
        try:
            entries = [entry for group in content.values() for entry in group]
            files = [f"{root}/" + entry["path"].replace("\\", "/") for entry in entries]
            arrays = {
                "names": np.array([entry["name"] for entry in entries], str),
                "boxes": np.array([entry["box3d_lidar"] for entry in entries] or np.zeros((0, 9)), np.float32),
                "difficulties": np.array([entry.get("difficulty", 0) for entry in entries], np.int64),
                "counts": np.array([entry["num_points_in_gt"] for entry in entries], np.int64),
            }
            if arrays["boxes"].shape[1:] not in ((7,), (9,)):
                raise ValueError("a box has neither 7 nor 9 values")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"this is not an object database of OpenPCDet ({error!r})", path=path, fix=_FIX) from error
        for file, count in zip(files, arrays["counts"].tolist(), strict=True):
            _check_size(file, count, columns, listed_in=path)
        numbers, paths = np.arange(len(files)), np.array([file.encode() for file in files], bytes)
        write_arrays(target, **arrays, starts=0 * numbers, file_numbers=numbers, files=paths)

    folder = prepared(root, path.stem, [str(root), columns], [path], convert)
    return ObjectDatabase(**read_arrays(folder, ObjectDatabase, but=("columns",)), columns=columns)


def _check_size(file: str, points: int, columns: int, listed_in: Path) -> None:
    try:
        size = os.stat(file).st_size  # noqa: PTH116  (a Path for each of a million objects takes seconds)
    except (OSError, ValueError):
        size = None
    if size != 4 * columns * points:
        found = "it is missing" if size is None else f"it has {size:,} bytes"
        problem = f"the file should hold {points:,} points of {columns} float32 values, but {found}"
        fix = f"restore it, or move {listed_in} away so that pcdet prepares a new database"
        raise DataError(problem, path=Path(file), fix=fix)
