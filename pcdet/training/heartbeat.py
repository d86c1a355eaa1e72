"""Each rank's note of what it is doing, which outlives the process, and a watchdog that ends a hang.

The next process reads the notes to learn how the last one died. So any supervisor will do, torchrun's included.
"""

import contextlib
import faulthandler
import json
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pcdet.io.atomic import write_json
from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Action, Cause, Incident

_FATAL_DEATHS = 2  # a GPU's errors surface late, so after one death the batch at hand may be innocent
_SLACK = 1.05  # how much later than its timeout the watchdog may strike
_LONGEST_STACK = 4000  # characters


@dataclass
class Note:
    step: int | None = None
    epoch: int | None = None
    positions: Sequence[int] = ()
    frames: Sequence[str] = ()
    voxels: int = 0
    evaluating: bool = False
    waiting: bool = False  # for other ranks
    last_words: str = ""


class Vitals:
    """Use it in a `with` block, and call `sign_off` on any orderly end."""

    def __init__(self, folder: Path, rank: int, hang_timeout: float | None) -> None:
        self._timeout, self._deadline, self._note = hang_timeout, -math.inf, Note()
        self._paths = folder / f"rank_{rank}.json", folder / f"rank_{rank}.stack"

    def __enter__(self) -> "Vitals":
        self._paths[0].parent.mkdir(parents=True, exist_ok=True)
        self._notes, self._stacks = (path.open("wb", buffering=0) for path in self._paths)
        if self._timeout:
            faulthandler.enable(self._stacks)
        self.rest()
        return self

    def __exit__(self, *_: object) -> None:
        if self._timeout:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()
        self._notes.close()
        self._stacks.close()

    def working_on(self, note: Note) -> None:
        self._note = note
        self._write(self._timeout)

    def waiting(self) -> None:
        """With more patience, so that the rank that stalled is the first to be ended."""
        self._note.waiting = True
        self._write(self._timeout and 2 * self._timeout)

    def rest(self) -> None:
        """No batch is at hand, and whatever follows may take long."""
        self._note = Note()
        self._write(None)

    def dying(self, last_words: str) -> None:
        self._note.last_words = last_words
        self._write(self._timeout)

    def sign_off(self) -> None:
        self._notes.truncate(0)

    def _write(self, timeout: float | None) -> None:
        # Not flushed to the disk: it need only outlive the process.
        with contextlib.suppress(OSError):
            self._notes.seek(0)
            self._notes.write(json.dumps(vars(self._note), default=list).encode() + b"\n")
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


@dataclass
class Quarantine:
    """The frames of batches that killed the process twice. It lasts until the run is next started by hand."""

    deaths: dict[str, int] = field(default_factory=dict)  # by batch
    training: dict[str, int] = field(default_factory=dict)  # frame -> the step from which it is set aside
    evaluation: list[str] = field(default_factory=list)

    def frames_at(self, step: int) -> frozenset[str]:
        return frozenset(frame for frame, start in self.training.items() if step >= start)

    def blame(self, note: Note, rank: int) -> bool:
        """Count a death. True if the batch is now set aside."""
        batch = f"{rank} {note.frames if note.evaluating else note.step}"
        self.deaths[batch] = self.deaths.get(batch, 0) + 1
        if self.deaths[batch] >= _FATAL_DEATHS and note.evaluating:
            self.evaluation += note.frames
        elif self.deaths[batch] >= _FATAL_DEATHS:
            self.training = dict.fromkeys(note.frames, note.step or 0) | self.training
        return self.deaths[batch] >= _FATAL_DEATHS


def post_mortem(folder: Path, restarted: bool, incidents: IncidentLog) -> Quarantine:
    """Record how the last process ended, unless it signed off.

    A batch is blamed only if a supervisor has `restarted` the run. Otherwise the whole job was ended from outside.
    """
    record = folder / "quarantine.json"
    quarantine = Quarantine(**_read_json(record)) if restarted else Quarantine()
    notes = {
        int(path.stem.removeprefix("rank_")): Note(**fields)
        for path in sorted(folder.glob("rank_*.json"))
        if (fields := _read_json(path))
    }
    busy = {rank: note for rank, note in notes.items() if not note.waiting}
    for rank, note in (busy or notes or ({0: Note()} if restarted else {})).items():
        stack_file = folder / f"rank_{rank}.stack"
        stack = stack_file.read_text(errors="replace")[:_LONGEST_STACK] if stack_file.exists() else ""
        hung, headline = stack.startswith("Timeout"), stack.partition("\n")[0]
        detail = f"rank {rank} made no progress within HANG_TIMEOUT" if hung else note.last_words or headline
        detail = detail or f"rank {rank} was killed, perhaps by the kernel for lack of memory"
        set_aside = restarted and bool(note.frames) and quarantine.blame(note, rank)
        cause, action = Cause.HANG if hung else Cause.PROCESS_DEATH, Action.SET_ASIDE if set_aside else Action.RESTART
        place = {"step": note.step, "epoch": note.epoch, "positions": list(note.positions), "rank": rank}
        incidents.record(Incident(cause, action, note.frames, note.voxels, detail), **place, stack=stack)
    write_json(record, asdict(quarantine))
    for path in folder.glob("rank_*"):
        path.unlink()
    return quarantine


def _read_json(path: Path) -> dict[str, Any]:
    """The first value in the file. The rest of a longer, older note may follow it."""
    try:
        return json.JSONDecoder().raw_decode(path.read_text(encoding="utf-8"))[0]
    except (OSError, ValueError):
        return {}
