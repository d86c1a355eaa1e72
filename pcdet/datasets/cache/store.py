"""Where prepared data is kept: one folder for each state of the files that it was made from.

A folder's name ends in a hash of its recipe and of its input files' sizes and times, so stale data is never found.
It appears whole, by one rename, and is never changed. So nothing is ever overwritten.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
from filelock import FileLock

from pcdet.console import log
from pcdet.datasets.cache.parallel import in_parallel
from pcdet.errors import DataError
from pcdet.io.atomic import PARTIAL_SUFFIX, write_json
from pcdet.io.leases import take_lease, unleased
from pcdet.io.npy import NPY_ERRORS
from pcdet.structures.geometry import Array

FORMAT_VERSION = 1
FOLDER = "pcdet_prepared"
_MANIFEST = "manifest.json"
_HASH_DIGITS = 16  # in a folder's name
_MAPPED_FROM = 1 << 20  # bytes; a larger array is memory-mapped
_KEPT_VERSIONS = 2  # folders of one name, beside those that a running process uses
_FIX = "delete this folder, and pcdet will prepare it again"


def cache_folder() -> Path:
    """Return the user's cache folder, which `PCDET_CACHE_DIR` overrides."""
    return Path(os.environ.get("PCDET_CACHE_DIR") or platformdirs.user_cache_dir("pcdet"))


def is_writable(folder: Path) -> bool:
    """Whether `folder` may be made or written to. A read-only mark is respected even where root could ignore it."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    write_bits = existing.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    return existing.is_dir() and write_bits != 0 and os.access(existing, os.W_OK)


def prepared(
    root: Path, name: str, recipe: object, files: Iterable[Path], make: Callable[[Path], None], in_place: bool = True
) -> Path:
    """Find a folder of prepared data, and make it first if it is missing or its inputs have changed.

    No other run deletes the folder while this command or script runs.

    Args:
        root: The data set's folder.
        name: The beginning of the folder's name, such as `infos_train`.
        recipe: All that the result depends on beside `files`, as values that JSON can hold.
        files: The files that it is made from. Their sizes and times count, and they need not exist.
        make: Fills the empty folder that it is given.
        in_place: Whether to write under `root` where that is allowed. Otherwise it goes to the cache folder.

    Returns:
        The folder.

    Raises:
        DataError: If it cannot be written, is damaged, or has another format.
    """
    file_states = [_file_state(file) for file in files]
    folder = _choose_folder(root, _folder_name(name, [recipe, file_states]), in_place)
    take_lease(folder / _MANIFEST)
    if not folder.is_dir():
        with _writing(folder.parent):
            _make_once(folder, name, make)
    _check_format(folder)
    return folder


class Part(NamedTuple):
    """One of many folders that are prepared alike, such as a recording's.

    Attributes:
        name: The beginning of its name.
        recipe: All that it depends on, as values that JSON can hold.
        make: Fills the empty folder that it is given, or raises a `DataError`.
    """

    name: str
    recipe: object
    make: Callable[[Path], None]


def prepared_parts(
    root: Path, group: str, parts: Sequence[Part], title: str, replace: bool = False
) -> list[Path | DataError]:
    """Find many folders of prepared data, and make the missing ones in parallel.

    Each appears as soon as it is whole, so a preparation that was stopped goes on where it was. They take no leases,
    since a process may open only about a thousand files.

    Args:
        root: The data set's folder.
        group: The name of the folder that holds them.
        parts: What to prepare.
        title: The label of the progress bar.
        replace: Whether a new folder replaces the others of its name. That suits one that depends on no config.

    Returns:
        For each part its folder, or the error that kept it from being made.

    Raises:
        DataError: If the disk is full, or a folder is damaged or has another format.
    """
    folders = [_choose_folder(root, f"{group}/{_folder_name(part.name, part.recipe)}", True) for part in parts]
    outcomes: dict[Path, Path | DataError] = {folder: folder for folder in folders}
    missing = {folder: part for folder, part in zip(folders, parts, strict=True) if not folder.is_dir()}

    def make(folder: Path) -> Path | DataError:
        if folder.is_dir():  # another process held the lock
            return folder
        try:
            _fill_and_rename(folder, missing[folder].make)
        except DataError as error:
            return error
        if replace:
            _remove_old_versions(folder, missing[folder].name, kept=1)
        return folder

    if missing:
        parent = next(iter(missing)).parent
        with _writing(parent), _locked(parent):
            outcomes |= zip(missing, in_parallel(make, list(missing), title), strict=True)
    for outcome in outcomes.values():
        if isinstance(outcome, Path):
            _check_format(outcome)
    return [outcomes[folder] for folder in folders]


def existing_parts(root: Path, group: str) -> dict[str, Path]:
    """List the folders that `prepared_parts` has made in a group, by their parts' names."""
    folders = [path for place in reversed(_places(root)) for path in (place / group).glob("[!.]*")]
    return {path.name.rpartition("-")[0]: path for path in folders if _format_version(path) == FORMAT_VERSION}


def digest(*arrays: Array) -> str:
    """Hash arrays, for a recipe that depends on values and not on files."""
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def files_under(root: Path) -> list[Path]:
    """List the files below a folder in a fixed order, through links too, without hidden files and prepared data."""
    files = []
    visited = set()  # a link may lead back to a folder above it
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real_folder = os.path.realpath(folder)
        if real_folder in visited:
            subfolders.clear()
            continue
        visited.add(real_folder)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != FOLDER)
        files += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
    return files


def write_arrays(folder: Path, **arrays: Array) -> None:
    """Save each array as `<name>.npy` in a folder, which is made if need be."""
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array, allow_pickle=False)


def read_arrays(folder: Path, record_class: type, without: Collection[str] = ()) -> dict[str, Array]:
    """Read an array for each field of a dataclass. Large ones are mapped, so that all workers share their memory.

    Args:
        folder: What `write_arrays` filled.
        record_class: The dataclass, whose field names are the file names.
        without: Fields that have no file.

    Returns:
        The arrays by name.

    Raises:
        DataError: If a file is missing or damaged.
    """
    names = [field.name for field in dataclasses.fields(record_class) if field.name not in without]
    try:
        return {name: _read_array(folder / f"{name}.npy") for name in names}
    except (OSError, *NPY_ERRORS) as error:
        raise DataError("the prepared data is damaged", path=folder, fix=_FIX) from error


def read_rows_of(array: Array, rows: Array) -> Array:
    """Copy some rising rows, which lie close together, of an array that `read_arrays` gave.

    They are read from the file. Through the mapping, each such access would add up to 2 MB to the process's memory.
    """
    if not isinstance(array, np.memmap) or array.filename is None or len(rows) == 0:
        return np.asarray(array[rows])
    shape = (rows[-1] + 1 - rows[0], *array.shape[1:])
    offset = array.offset + int(rows[0]) * array.strides[0]
    return np.fromfile(array.filename, array.dtype, math.prod(shape), offset=offset).reshape(shape)[rows - rows[0]]


def _read_array(file: Path) -> Array:
    if file.stat().st_size > _MAPPED_FROM:
        return np.load(file, mmap_mode="r")
    return np.load(file)


def _file_state(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _folder_name(name: str, recipe: object) -> str:
    return f"{name}-{hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:_HASH_DIGITS]}"


def _places(root: Path) -> tuple[Path, Path]:
    """Where a data set's prepared folders may be: beside the data, and in the cache."""
    root_hash = hashlib.sha256(bytes(root)).hexdigest()[:8]
    return root / FOLDER, cache_folder() / f"{root.name}-{root_hash}"


def _choose_folder(root: Path, folder_name: str, in_place: bool) -> Path:
    """The folder that exists, beside the data or in the cache; or else the place where it should be made."""
    beside_data, in_cache = (place / folder_name for place in _places(root))
    for folder in (beside_data, in_cache):
        if folder.is_dir():
            return folder
    if in_place and is_writable(beside_data.parent):
        return beside_data
    return in_cache


def _format_version(folder: Path) -> object:
    """The version in a folder's manifest, or None if pcdet did not write the folder or it is damaged."""
    try:
        return json.loads((folder / _MANIFEST).read_bytes())["pcdet_format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _check_format(folder: Path) -> None:
    version = _format_version(folder)
    if not version:
        raise DataError("the prepared data is damaged", path=folder, fix=_FIX)
    if version != FORMAT_VERSION:
        problem = f"the prepared data has format {version}, and this pcdet reads {FORMAT_VERSION}"
        raise DataError(problem, path=folder, fix=_FIX)


@contextlib.contextmanager
def _writing(parent: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "free some disk space, or set PCDET_CACHE_DIR to a folder that you may write to"
        raise DataError(f"cannot write prepared data ({error.strerror})", path=parent, fix=fix) from error


@contextlib.contextmanager
def _locked(parent: Path) -> Iterator[None]:
    """Keep other processes from preparing anything here, so that ranks that start together do the work once."""
    parent.mkdir(parents=True, exist_ok=True)
    with FileLock(parent / ".lock"):
        _remove_abandoned(parent)
        yield


def _make_once(folder: Path, name: str, make: Callable[[Path], None]) -> None:
    with _locked(folder.parent):
        if folder.is_dir():
            take_lease(folder / _MANIFEST)
            return
        _fill_and_rename(folder, make)
        take_lease(folder / _MANIFEST)
        log.info(f"Prepared {folder}")
        _remove_old_versions(folder, name)


def _temporary_name(parent: Path) -> Path:
    return parent / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"


def _remove_abandoned(parent: Path) -> None:
    """Remove what a killed process left under a `_temporary_name`."""
    any_uuid = "[0-9a-f]" * 32
    for abandoned in parent.glob(f".{any_uuid}{PARTIAL_SUFFIX}"):
        shutil.rmtree(abandoned, ignore_errors=True)


def _fill_and_rename(folder: Path, make: Callable[[Path], None]) -> None:
    partial = _temporary_name(folder.parent)
    partial.mkdir()
    try:
        make(partial)
        write_json(partial / _MANIFEST, {"pcdet_format_version": FORMAT_VERSION})
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _remove_old_versions(newest: Path, name: str, kept: int = _KEPT_VERSIONS) -> None:
    """Keep the newest few folders of one name. A folder without a manifest is not pcdet's, and stays."""
    same_name = re.compile(rf"{re.escape(name)}-[0-9a-f]{{{_HASH_DIGITS}}}")
    older = []
    for path in newest.parent.iterdir():
        if same_name.fullmatch(path.name) and path != newest and _format_version(path):
            older.append(path)
    older.sort(key=os.path.getmtime, reverse=True)
    for stale in older[kept - 1 :]:
        _remove_unless_in_use(stale)


def _remove_unless_in_use(folder: Path) -> None:
    """It goes by one rename, so that nobody finds half of it."""
    renamed = _temporary_name(folder.parent)
    with contextlib.suppress(OSError), unleased(folder / _MANIFEST):
        folder.rename(renamed)
    shutil.rmtree(renamed, ignore_errors=True)
