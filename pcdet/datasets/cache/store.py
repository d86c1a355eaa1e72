"""Where prepared data is kept: one folder for each state of the files that it was made from.

A folder appears whole, by one rename, and is never changed. So nothing is ever overwritten.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import platformdirs
from filelock import FileLock

from pcdet.console import log
from pcdet.errors import DataError
from pcdet.io.atomic import PARTIAL_SUFFIX, write_json
from pcdet.io.leases import take_lease, unleased
from pcdet.io.npy import NPY_ERRORS
from pcdet.structures.geometry import Array

FORMAT_VERSION = 1
FOLDER = "pcdet_prepared"
_MANIFEST = "manifest.json"
_MAPPED_FROM = 1 << 20  # bytes
_KEPT = 2  # folders of one name, beside those that a running process uses
_FIX = "delete this folder, and pcdet will prepare it again"


def cache_folder() -> Path:
    return Path(os.environ.get("PCDET_CACHE_DIR") or platformdirs.user_cache_dir("pcdet"))


def is_writable(folder: Path) -> bool:
    """Whether `folder` may be made or written to. A read-only mark is respected even where root could ignore it."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    marked = existing.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    return existing.is_dir() and bool(marked) and os.access(existing, os.W_OK)


def prepared(
    root: Path, name: str, recipe: object, files: Iterable[Path], make: Callable[[Path], None], in_place: bool = True
) -> Path:
    """The folder that `make` fills. It runs again only when `recipe` or the size or time of a file changes.

    It is made under `root` if `in_place` and that can be written to, and otherwise in the cache. No other run
    deletes it while this command or script runs.
    """
    state = hashlib.sha256(json.dumps([recipe, [_state(file) for file in files]]).encode()).hexdigest()
    places = root / FOLDER, cache_folder() / f"{root.name}-{hashlib.sha256(bytes(root)).hexdigest()[:8]}"
    folders = [place / f"{name}-{state[:16]}" for place in places]
    folder = next(filter(Path.is_dir, folders), folders[0 if in_place and is_writable(places[0]) else 1])
    take_lease(folder / _MANIFEST)
    if not folder.is_dir():
        try:
            _make(folder, name, make)
        except OSError as error:
            fix = "free some disk space, or set PCDET_CACHE_DIR to a folder that you may write to"
            raise DataError(f"cannot write prepared data ({error.strerror})", path=folder.parent, fix=fix) from error
    if (version := _version(folder)) != FORMAT_VERSION:
        problem = f"has format {version}, and this pcdet reads {FORMAT_VERSION}" if version else "is damaged"
        raise DataError(f"the prepared data {problem}", path=folder, fix=_FIX)
    return folder


def digest(*arrays: Array) -> str:
    """For a recipe that depends on values, not on files."""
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
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array, allow_pickle=False)


def read_arrays(folder: Path, kind: type, but: Iterable[str] = ()) -> dict[str, Array]:
    """One for each field of the dataclass `kind`. Large ones are mapped, so that all workers share their memory."""
    files = {field.name: folder / f"{field.name}.npy" for field in dataclasses.fields(kind) if field.name not in but}
    try:
        return {
            name: np.load(file, "r" if file.stat().st_size > _MAPPED_FROM else None) for name, file in files.items()
        }
    except (OSError, *NPY_ERRORS) as error:
        raise DataError("the prepared data is damaged", path=folder, fix=_FIX) from error


def _state(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _version(folder: Path) -> object:
    try:
        return json.loads((folder / _MANIFEST).read_bytes())["pcdet_format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _make(folder: Path, name: str, make: Callable[[Path], None]) -> None:
    place = folder.parent
    place.mkdir(parents=True, exist_ok=True)
    with FileLock(place / ".lock"):  # ranks that start together do the work once
        if folder.is_dir():
            take_lease(folder / _MANIFEST)
            return
        for abandoned in place.glob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
            shutil.rmtree(abandoned, ignore_errors=True)
        partial = place / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        partial.mkdir()
        try:
            make(partial)
            write_json(partial / _MANIFEST, {"pcdet_format_version": FORMAT_VERSION})
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        take_lease(folder / _MANIFEST)
        log.info(f"Prepared {folder}")
        ours = re.compile(re.escape(name) + r"-[0-9a-f]{16}")
        older = [path for path in place.iterdir() if ours.fullmatch(path.name) and path != folder and _version(path)]
        for stale in sorted(older, key=os.path.getmtime, reverse=True)[_KEPT - 1 :]:
            _remove_unless_in_use(stale)


def _remove_unless_in_use(folder: Path) -> None:
    """It goes by one rename, so that nobody finds half of it."""
    doomed = folder.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    with contextlib.suppress(OSError), unleased(folder / _MANIFEST):
        folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)
