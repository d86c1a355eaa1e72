"""A small file for what must be written even when the disk is full."""

import contextlib
import io
import json
import os
from pathlib import Path
from typing import Any

from pcdet.streams import Outage

_RESERVED_BYTES = 8192
_MOST_READ_BYTES = 1 << 20


class ReservedFile:
    """It takes its room at the first write, and is overwritten in place from then on. No method raises `OSError`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: io.FileIO | None = None
        self._outage = Outage(path)

    def read(self) -> str:
        """The text without its padding. Empty if there is no such file."""
        try:
            with self._path.open("rb") as file:
                return file.read(_MOST_READ_BYTES).decode(errors="replace").strip()
        except OSError:
            return ""

    def read_json(self) -> dict[str, Any]:
        """The first value in the file, or an empty dict. The rest of a longer, older value may follow it."""
        try:
            value, _ = json.JSONDecoder().raw_decode(self.read())
        except ValueError:
            return {}
        return value

    def write_json(self, value: dict[str, Any]) -> None:
        """Put the value at the start of the file. Any sequence in it becomes a list."""
        content = json.dumps(value, default=list).encode() + b"\n"
        if self._file is None:
            content = content.ljust(_RESERVED_BYTES)
        self._overwrite(content)

    def blank(self) -> io.FileIO | None:
        """Clear it, and return it open at its start if it could be opened."""
        old_size = len(self.read().encode())
        self._overwrite(b" " * max(_RESERVED_BYTES, old_size))
        if self._file is not None:
            self._file.seek(0)
        return self._file

    def close(self) -> None:
        """The file stays on the disk."""
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()

    def _overwrite(self, content: bytes) -> None:
        """Not flushed to the disk: it need only outlive the process."""
        with self._outage.attempt():
            if self._file is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch()
                self._file = io.FileIO(self._path, "r+")
            self._file.seek(0)
            self._file.write(content)
        if self._outage.error:  # outdated content would put the blame for a death on the wrong frames
            with contextlib.suppress(OSError):
                os.truncate(self._path, 0)
