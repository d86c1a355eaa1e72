"""Each rank's note of what it is doing, which outlives the process, and a watchdog that ends a hang.

The next process reads the notes to learn how the last one died. So any supervisor will do, torchrun's included.
"""

import contextlib
import faulthandler
import io
import json
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pcdet.streams import Outage

_SLACK = 1.05  # how much later than its timeout the watchdog may strike
_RESERVED_BYTES = 8192  # for each file


@dataclass
class Progress:
    """What a rank is doing. With every field at its default, that is nothing in particular."""

    step: int | None = None
    epoch: int | None = None
    positions: Sequence[int] = ()
    frames: Sequence[str] = ()
    voxels: int = 0
    preparing: bool = False
    evaluating: bool = False
    kernel: str = ""  # whose self-check is running
    waiting: bool = False  # for other ranks
    lost_contact: bool = False  # with them
    signed_off: bool = False  # it ended in good order
    fatal_error: str = ""  # the error that it ended with


class ReservedFile:
    """A small file that is overwritten in place, so that it needs no new room once the disk is full."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: io.FileIO | None = None
        self._outage = Outage(path)

    def read(self) -> str:
        try:
            with self._path.open("rb") as file:
                return file.read(1 << 20).decode(errors="replace").strip()
        except OSError:
            return ""

    def read_json(self) -> dict[str, Any]:
        """The first value in the file. The rest of a longer, older one may follow it."""
        try:
            return json.JSONDecoder().raw_decode(self.read())[0]
        except ValueError:
            return {}

    def write_json(self, value: dict[str, Any]) -> None:
        content = json.dumps(value, default=list).encode() + b"\n"
        self._overwrite(content if self._file else content.ljust(_RESERVED_BYTES))

    def blank(self) -> io.FileIO | None:
        """Clear it, and return it open at its start if it could be opened."""
        self._overwrite(b" " * max(_RESERVED_BYTES, len(self.read().encode())))
        if self._file:
            self._file.seek(0)
        return self._file

    def close(self) -> None:
        if self._file:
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
        if self._outage.error:  # an outdated note would put the blame on the wrong frames
            with contextlib.suppress(OSError):
                os.truncate(self._path, 0)


def note_file(folder: Path, rank: int) -> ReservedFile:
    return ReservedFile(folder / f"rank_{rank}.json")


def stack_file(folder: Path, rank: int) -> ReservedFile:
    """Where a crash or the watchdog leaves the stack of each thread."""
    return ReservedFile(folder / f"rank_{rank}.stack")


def read_notes(folder: Path) -> dict[int, Progress]:
    """By rank."""
    ranks = sorted(int(path.stem.removeprefix("rank_")) for path in folder.glob("rank_*.json"))
    return {rank: Progress(**fields) for rank in ranks if (fields := note_file(folder, rank).read_json())}


class Heartbeat:
    """Use it in a `with` block, and call `sign_off` on any orderly end. Without a timeout there is no watchdog."""

    def __init__(self, folder: Path, rank: int, hang_timeout: float | None) -> None:
        self._timeout = hang_timeout
        self._deadline = -math.inf
        self._note = Progress()
        self._note_file = note_file(folder, rank)
        self._stack_file = stack_file(folder, rank)

    def __enter__(self) -> "Heartbeat":
        self._stacks = self._stack_file.blank() or io.FileIO(os.devnull, "w")
        if self._timeout:
            faulthandler.enable(self._stacks)
        self.take_time(Progress())
        return self

    def __exit__(self, *_: object) -> None:
        if self._timeout:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()
        self._note_file.close()
        self._stack_file.close()

    def working_on(self, note: Progress) -> None:
        """Work that must end within the timeout."""
        self._note = note
        self._write(self._timeout)

    def take_time(self, note: Progress) -> None:
        """Work that may take however long."""
        self._note = note
        self._write(None)

    def renew(self) -> None:
        """The work at hand starts again."""
        self._write(self._timeout)

    def checking_kernel(self, kernel: str) -> None:
        self._note.kernel = kernel
        self._note_file.write_json(vars(self._note))

    def waiting(self) -> None:
        """With more patience, so that the rank that stalled is the first to be ended."""
        self._note.waiting = True
        self._write(self._timeout and 2 * self._timeout)

    def dying(self, fatal_error: str, lost_contact: bool) -> None:
        """A rank's own error may surface only once it waits for the others. It is to blame all the same."""
        self._note.fatal_error = fatal_error
        self._note.lost_contact = lost_contact
        self._note.waiting = lost_contact
        self._write(self._timeout)

    def sign_off(self, error: str = "") -> None:
        self.take_time(Progress(signed_off=True, fatal_error=error))

    def _write(self, timeout: float | None) -> None:
        self._note_file.write_json(vars(self._note))
        if self._timeout:
            self._arm(timeout)

    def _arm(self, timeout: float | None) -> None:
        """The watchdog is a thread outside the interpreter, so it also ends a hang that holds the interpreter's lock.

        Arming it starts a new thread, so one that is about right is left running.
        """
        now = time.monotonic()
        if timeout is None:
            faulthandler.cancel_dump_traceback_later()
            self._deadline = -math.inf
        elif not timeout <= self._deadline - now <= _SLACK * timeout:
            faulthandler.dump_traceback_later(_SLACK * timeout, file=self._stacks, exit=True)
            self._deadline = now + _SLACK * timeout
