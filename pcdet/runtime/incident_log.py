"""`incidents.jsonl`: one line for each incident, from all ranks and all restarts of a run."""

import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

from filelock import FileLock

from pcdet.console import log
from pcdet.runtime.incidents import Action, Cause, Incident

FORMAT_VERSION = 1
FILE_NAME = "incidents.jsonl"
_SHOWN = 5  # of one kind, in the terminal
_ONCE_PER_FRAME = (Cause.UNREADABLE, Cause.NON_FINITE_POINTS, Cause.NO_BOXES)  # they would recur in every epoch
_LAST_WORDS = (Action.STOP,)  # the error that follows says it all


def parse_lines(text: bytes) -> list[dict[str, Any]]:
    """One entry for each line. A line that a kill or a full disk cut short gives an empty one."""
    entries = []
    for line in text.splitlines():
        try:
            entry = json.loads(line)
        except ValueError:
            entry = None
        entries.append(entry if isinstance(entry, dict) and {"cause", "action", "frames"} <= entry.keys() else {})
    return entries


class IncidentLog:
    def __init__(self, folder: Path, rank: int = 0) -> None:
        self.path, self.rank = folder / FILE_NAME, rank
        self._lock = FileLock(folder / ".incidents.lock")  # appends from several machines would overwrite each other
        self._counts: Counter[tuple[str, str]] = Counter()
        self._shown: Counter[tuple[Cause, Action]] = Counter()
        self._reported: set[tuple[str, ...]] = set()
        self._bytes_read = 0
        self._unwritten: list[dict[str, Any]] = []  # while the disk is full
        self._failure = ""

    def record(self, incident: Incident, **context: Any) -> None:
        """`context` adds fields to the line, such as the step. A line that does not fit waits for `flush`."""
        if incident.cause in _ONCE_PER_FRAME:
            self._catch_up()
            key = (incident.cause.value, incident.action.value, *incident.frames)
            if key in self._reported:
                return
            self._reported.add(key)
        entry = {
            "format_version": FORMAT_VERSION,
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "step": None,
            "rank": self.rank,
            "frames": list(incident.frames),
            "voxels": incident.voxels,
            "cause": incident.cause.value,
            "action": incident.action.value,
            "detail": incident.detail,
            **context,
        }
        text = str(incident) if entry["step"] is None else f"step {entry['step']}: {incident}"
        self._unwritten.append(entry)
        self.flush()
        self._shown[incident.cause, incident.action] += 1
        if (shown := self._shown[incident.cause, incident.action]) <= _SHOWN and incident.action not in _LAST_WORDS:
            log.warning(text + (f"\n  (more of this kind go to {self.path} only)" if shown == _SHOWN else ""))

    def flush(self) -> None:
        """Write the lines that are waiting, if there is room now."""
        try:
            while self._unwritten:
                self._append(json.dumps(self._unwritten[0]).encode() + b"\n")
                del self._unwritten[0]
        except OSError as error:
            is_new = not self._failure
            self._failure = error.strerror or str(error)
            if is_new:
                log.warning(f"{self.path} cannot be written ({self._failure}); incidents wait in memory until it can")
        else:
            self._failure = ""

    def counts(self) -> Counter[tuple[str, str]]:
        """By (cause, action)."""
        self._catch_up()
        return self._counts + Counter((entry["cause"], entry["action"]) for entry in self._unwritten)

    def summary(self) -> str:
        self.flush()
        rows = [f"  {count:6}  {cause:20}{action}" for (cause, action), count in sorted(self.counts().items())]
        if self._unwritten:
            rows.append(f"  {len(self._unwritten)} of them are missing from that file ({self._failure})")
        return "\n".join([f"Incidents ({self.path}):", *rows]) if rows else "Incidents: none"

    def _append(self, line: bytes) -> None:
        """The whole line, or nothing."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock, self.path.open("a+b", buffering=0) as file:
            size = file.tell()
            file.seek(max(0, size - 1))
            if file.read(1) not in (b"", b"\n"):  # a kill cut the last line short
                line = b"\n" + line
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError:
                file.truncate(size)
                raise

    def _catch_up(self) -> None:
        if not self.path.is_file() or self.path.stat().st_size <= self._bytes_read:
            return
        with self.path.open("rb") as file:
            file.seek(self._bytes_read)
            text = file.read()
        whole_lines = text[: text.rfind(b"\n") + 1]
        self._bytes_read += len(whole_lines)
        for entry in filter(None, parse_lines(whole_lines)):
            self._counts[entry["cause"], entry["action"]] += 1
            if entry["cause"] in _ONCE_PER_FRAME:
                self._reported.add((entry["cause"], entry["action"], *entry["frames"]))
