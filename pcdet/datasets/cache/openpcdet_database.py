"""Opens the object databases that OpenPCDet prepared, which have one file of points for each object."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pcdet.datasets.cache.object_database import RESTORE_DATABASE, ObjectDatabase, check_points_file, stack_boxes
from pcdet.datasets.cache.store import prepared, read_arrays, write_arrays
from pcdet.errors import DataError
from pcdet.io.pickles import read_pickle


def read_openpcdet_databases(paths: Sequence[Path], root: Path, columns: int) -> ObjectDatabase:
    """Open `*_dbinfos_*.pkl` files as one database. Each is converted to arrays once; the points stay where they are.

    Args:
        paths: One or more pickles.
        root: The folder that the paths in their entries are relative to.
        columns: The number of values for each point.

    Raises:
        DataError: If a pickle is no database, or a file of points has the wrong size.
    """
    return ObjectDatabase.concatenate([_read(path, root, columns) for path in paths])


def _read(path: Path, root: Path, columns: int) -> ObjectDatabase:
    def make(target: Path) -> None:
        _convert(path, root, columns, target)

    folder = prepared(root, path.stem, [str(root), columns], [path], make)
    return ObjectDatabase(**read_arrays(folder, ObjectDatabase, without=("columns",)), columns=columns)


def _convert(path: Path, root: Path, columns: int, target: Path) -> None:
    """The pickle maps each class name to a list of entries."""
    content = read_pickle(path)
    try:
        entries = [entry for class_entries in content.values() for entry in class_entries]
        files = [f"{root}/" + entry["path"].replace("\\", "/") for entry in entries]
        names = np.array([entry["name"] for entry in entries], str)
        boxes = stack_boxes([entry["box3d_lidar"] for entry in entries])
        difficulties = np.array([entry.get("difficulty", 0) for entry in entries], np.int64)
        counts = np.array([entry["num_points_in_gt"] for entry in entries], np.int64)
        if boxes.shape[1:] not in ((7,), (9,)):
            raise ValueError("a box has neither 7 nor 9 values")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"this is not an object database of OpenPCDet ({error!r})"
        raise DataError(problem, path=path, fix=RESTORE_DATABASE) from error

    for file, count in zip(files, counts.tolist(), strict=True):
        check_points_file(file, count, columns, listed_in=path)
    file_numbers = np.arange(len(files))
    write_arrays(
        target,
        names=names,
        boxes=boxes,
        difficulties=difficulties,
        counts=counts,
        starts=np.zeros_like(file_numbers),
        file_numbers=file_numbers,
        files=np.array([os.fsencode(file) for file in files], bytes),
    )
