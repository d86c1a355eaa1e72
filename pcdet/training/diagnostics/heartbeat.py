"""Each rank's record of what it is doing, which outlives the process, and a watchdog that ends a hang.

The next process reads the records to learn how the last one died. So any supervisor will do, torchrun's included.
"""

import faulthandler
import io
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pcdet.training.diagnostics.reserved_file import ReservedFile

_SLACK = 1.05  # how much later than its timeout the watchdog may strike
_FATAL_ERROR_KEY = "last_words"  # in the file, as every release has it


@dataclass
class Progress:
    """What a rank is doing. With every field at its default, that is nothing in particular.

    Attributes:
        step: the one at hand, counted from 0. None before the first.
        epoch: that step's, counted from 0.
        positions: of the batch's frames in that epoch's order, from which `pcdet replay` rebuilds it.
        frames: their ids.
        voxels: how many the batch has, once it is loaded.
        preparing: whether it is preparing the data.
        evaluating: whether it is validating, after `step`.
        kernel: the name of a kernel whose self-check is running.
        waiting: whether it is waiting for other ranks.
        lost_contact: whether it has lost them.
        signed_off: whether it has ended in good order.
        fatal_error: the error that it ended with, if any.
    """

    step: int | None = None
    epoch: int | None = None
    positions: Sequence[int] = ()
    frames: Sequence[str] = ()
    voxels: int = 0
    preparing: bool = False
    evaluating: bool = False
    kernel: str = ""
    waiting: bool = False
    lost_contact: bool = False
    signed_off: bool = False
    fatal_error: str = ""

    def to_json(self) -> dict[str, Any]:
        """The content of a rank's file."""
        fields = vars(self).copy()
        fields[_FATAL_ERROR_KEY] = fields.pop("fatal_error")
        return fields

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Progress":
        """From a rank's file. One of an earlier release has fewer fields."""
        fields = stored.copy()
        if _FATAL_ERROR_KEY in fields:
            fields["fatal_error"] = fields.pop(_FATAL_ERROR_KEY)
        return cls(**fields)


def progress_file(folder: Path, rank: int) -> ReservedFile:
    """Where a rank keeps its `Progress`."""
    return ReservedFile(folder / f"rank_{rank}.json")


def stack_file(folder: Path, rank: int) -> ReservedFile:
    """Where a crash or the watchdog leaves the stack of each thread."""
    return ReservedFile(folder / f"rank_{rank}.stack")


def read_progress(folder: Path) -> dict[int, Progress]:
    """The latest `Progress` of each rank that has left one, in the order of the ranks."""
    ranks = sorted(int(path.stem.removeprefix("rank_")) for path in folder.glob("rank_*.json"))
    progress_by_rank = {}
    for rank in ranks:
        stored = progress_file(folder, rank).read_json()
        if stored:
            progress_by_rank[rank] = Progress.from_json(stored)
    return progress_by_rank


class Heartbeat:
    """Writes a rank's `Progress`, and restarts the watchdog's clock each time.

    Use it in a `with` block, and call `sign_off` on any orderly end.

    Args:
        folder: the run's state folder.
        rank: this process's.
        hang_timeout: the seconds after which the watchdog ends the process. With None there is no watchdog.
    """

    def __init__(self, folder: Path, rank: int, hang_timeout: float | None) -> None:
        self._timeout = hang_timeout
        self._deadline = -math.inf
        self._progress = Progress()
        self._progress_file = progress_file(folder, rank)
        self._stack_file = stack_file(folder, rank)

    def __enter__(self) -> "Heartbeat":
        self._stacks = self._stack_file.blank() or io.FileIO(os.devnull, "w")
        if self._timeout:
            faulthandler.enable(self._stacks)
        self.working_untimed_on(Progress())
        return self

    def __exit__(self, *_: object) -> None:
        if self._timeout:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()
        self._progress_file.close()
        self._stack_file.close()

    def working_on(self, progress: Progress) -> None:
        """Begin work that must end within the timeout."""
        self._progress = progress
        self._write()
        self._arm_watchdog()

    def working_untimed_on(self, progress: Progress) -> None:
        """Begin work that may take however long."""
        self._progress = progress
        self._write()
        self._disarm_watchdog()

    def renew(self) -> None:
        """The work at hand starts again."""
        self.working_on(self._progress)

    def checking_kernel(self, kernel: str) -> None:
        """A kernel's self-check begins, or with an empty name ends."""
        self._progress.kernel = kernel
        self._write()

    def waiting(self) -> None:
        """Wait for the other ranks with twice the patience, so that the one that stalled is the first to be ended."""
        self._progress.waiting = True
        self._write()
        self._arm_watchdog(patience=2)

    def dying(self, fatal_error: str, lost_contact: bool) -> None:
        """Record the error that the process is about to end with."""
        self._progress.fatal_error = fatal_error
        self._progress.lost_contact = lost_contact
        # A rank's own error may surface only once it waits for the others. It is to blame all the same.
        self._progress.waiting = lost_contact
        self.renew()

    def sign_off(self, error: str = "") -> None:
        """Record an orderly end, which is no death even if it comes with an error."""
        self.working_untimed_on(Progress(signed_off=True, fatal_error=error))

    def _write(self) -> None:
        self._progress_file.write_json(self._progress.to_json())

    def _arm_watchdog(self, patience: int = 1) -> None:
        """The watchdog is a thread outside the interpreter, so it also ends a hang that holds the interpreter's lock.

        Arming it starts a new thread, so one that is about right is left running.
        """
        if not self._timeout:
            return
        timeout = patience * self._timeout
        now = time.monotonic()
        is_about_right = timeout <= self._deadline - now <= _SLACK * timeout
        if not is_about_right:
            faulthandler.dump_traceback_later(_SLACK * timeout, file=self._stacks, exit=True)
            self._deadline = now + _SLACK * timeout

    def _disarm_watchdog(self) -> None:
        if self._timeout:
            faulthandler.cancel_dump_traceback_later()
            self._deadline = -math.inf
