"""Writes that leave either the old file or the whole new one."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pcdet.errors import PcdetError

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which takes the place of `path` once it is complete and on disk.

    Missing folders are made.

    Raises:
        PcdetError: If the file cannot be written. `path` is then as it was.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        fix = "free some disk space, or choose a place that you may write to"
        raise PcdetError(f"cannot write the file ({error.strerror})", path=path, fix=fix) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    """Write a file atomically."""
    with atomic_write(path) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    """Write indented JSON atomically, as UTF-8."""
    text = json.dumps(value, indent=1, ensure_ascii=False) + "\n"
    # Python holds a byte of a file name that is not UTF-8 as half a surrogate pair. This writes JSON's escape for it.
    write_bytes(path, text.encode(errors="backslashreplace"))
