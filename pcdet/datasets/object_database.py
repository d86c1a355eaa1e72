"""Labelled objects with their points, for pasting."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import torch

from pcdet.datasets.scene import Scene, finite_points
from pcdet.datasets.store import read_arrays, write_arrays
from pcdet.errors import DataError
from pcdet.geometry import Array
from pcdet.io.pickles import read_pickle
from pcdet.ops import points_in_boxes

MARGIN = 0.01  # metres around a box, in x and y, that count as inside it
_POINTS_FILE = "points.bin"
_FIX = "restore the database, or move it away so that pcdet prepares a new one"


@dataclass(frozen=True)
class ObjectDatabase:
    """The points stay on disk, as float32 rows relative to the box centre."""

    names: Array  # [N] str
    boxes: Array  # [N, 7] float32
    difficulties: Array  # [N] int
    counts: Array  # [N] int: points
    files: Array  # [N] bytes: the path of the points, in UTF-8
    starts: Array  # [N] int: the first row in that file
    columns: Array  # [N] int

    @classmethod
    def concatenate(cls, parts: Sequence["ObjectDatabase"]) -> "ObjectDatabase":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def points(self, rows: Array, centres: Array) -> Array:
        """The points of these objects, placed at `centres: [len(rows), 3]`."""
        points = np.concatenate([self._read(row) for row in rows])
        points[:, :3] += centres.repeat(self.counts[rows], axis=0)
        return finite_points(points)

    def _read(self, row: int) -> Array:
        path, columns = Path(self.files[row].decode()), self.columns[row]
        try:
            values = np.fromfile(path, "<f4", self.counts[row] * columns, offset=4 * columns * self.starts[row])
            return values.reshape(self.counts[row], columns)
        except (OSError, ValueError) as error:
            raise DataError("an object's points are missing or cut off", path=path, fix=_FIX) from error


def cut_out_objects(scene: Scene) -> list[Array]:
    """The points in each box, relative to its centre."""
    inside = points_in_boxes(torch.from_numpy(scene.points), torch.from_numpy(scene.boxes), MARGIN).numpy()
    objects = [scene.points[mask] for mask in inside]
    for points, box in zip(objects, scene.boxes, strict=True):
        points[:, :3] -= box[:3]
    return objects


def write_database(folder: Path, objects: Iterable[tuple[str, Array, int, Array]]) -> None:
    """Each object is (name, box, difficulty, points). The points stream to disk."""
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
        boxes=np.array(boxes, np.float32).reshape(-1, 7),
        difficulties=np.array(difficulties, np.int64),
        counts=np.array(counts, np.int64),
    )


def read_database(folder: Path, columns: int) -> ObjectDatabase:
    arrays, path = read_arrays(folder), folder / _POINTS_FILE
    counts = arrays["counts"]
    _check_size(path, counts.sum(), columns)
    files, widths = np.full(len(counts), str(path).encode()), np.full(len(counts), columns)
    return ObjectDatabase(**arrays, files=files, starts=counts.cumsum() - counts, columns=widths)


def read_openpcdet_database(path: Path, root: Path, columns: int) -> ObjectDatabase:
    """A `*_dbinfos_*.pkl` file, whose entries name one file of points each, relative to `root`."""
    content = read_pickle(path)
    try:
        entries = [entry for group in content.values() for entry in group]
        files = [root / entry["path"].replace("\\", "/") for entry in entries]
        database = ObjectDatabase(
            names=np.array([entry["name"] for entry in entries], str),
            boxes=np.array([entry["box3d_lidar"] for entry in entries], np.float32).reshape(len(entries), 7),
            difficulties=np.array([entry.get("difficulty", 0) for entry in entries], np.int64),
            counts=np.array([entry["num_points_in_gt"] for entry in entries], np.int64),
            files=np.array([str(file).encode() for file in files], bytes),
            starts=np.zeros(len(entries), np.int64),
            columns=np.full(len(entries), columns),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"this is not an object database of OpenPCDet ({error!r})", path=path, fix=_FIX) from error
    for file, count in zip(files, database.counts, strict=True):
        _check_size(file, count, columns, listed_in=path)
    return database


def _check_size(path: Path, points: int, columns: int, listed_in: Path | None = None) -> None:
    size = path.stat().st_size if path.is_file() else None
    if size != 4 * columns * points:
        found = "it is missing" if size is None else f"it has {size:,} bytes"
        problem = f"the file should hold {points:,} points of {columns} float32 values, but {found}"
        fix = f"restore it, or move {listed_in or path.parent} away so that pcdet prepares a new database"
        raise DataError(problem, path=path, fix=fix)
