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
_MOST_SHOWN = 5  # of one kind, in the terminal
# These would recur in every epoch.
_ONCE_PER_FRAME = (Cause.UNREADABLE, Cause.UNREADABLE_IMAGE, Cause.NON_FINITE_POINTS, Cause.NO_BOXES)
_REQUIRED_KEYS = {"cause", "action", "frames"}

Entry = dict[str, Any]  # one line of the file


def parse_lines(text: bytes) -> list[Entry]:
    """One entry for each line. A line that a kill or a full disk cut short gives an empty one."""
    return [_parse_line(line) for line in text.splitlines()]


def _parse_line(line: bytes) -> Entry:
    try:
        entry = json.loads(line)
    except ValueError:
        return {}
    if isinstance(entry, dict) and entry.keys() >= _REQUIRED_KEYS:
        return entry
    return {}


class IncidentLog:
    """Appends one rank's incidents to the run's file, shows the first of each kind, and counts those of all ranks.

    It never raises for a full disk: the lines wait in memory until there is room.

    Attributes:
        path: the file.
        rank: the rank that the lines name.
    """

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self.path = folder / FILE_NAME
        self.rank = rank
        self._lock = FileLock(folder / ".incidents.lock")  # appends from several machines would overwrite each other
        self._counts_in_file: Counter[tuple[str, str]] = Counter()
        self._counts_shown: Counter[tuple[Cause, Action]] = Counter()
        self._reported_frames: set[tuple[str, ...]] = set()  # cause, action, and then the frames
        self._bytes_read = 0
        self._unwritten: list[Entry] = []  # while the disk is full
        self._write_error = ""

    def record(self, incident: Incident, **context: Any) -> None:
        """Add a line. `context` adds fields to it, such as the step. A line that does not fit waits for `flush`."""
        if incident.cause in _ONCE_PER_FRAME:
            self._read_new_lines()
            key = (incident.cause.value, incident.action.value, *incident.frames)
            if key in self._reported_frames:
                return
            self._reported_frames.add(key)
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
        self._unwritten.append(entry)
        self.flush()
        self._show(incident, entry["step"])

    def flush(self) -> None:
        """Write the lines that are waiting, if there is room now."""
        try:
            while self._unwritten:
                self._append(json.dumps(self._unwritten[0]).encode() + b"\n")
                del self._unwritten[0]
        except OSError as error:
            is_new = not self._write_error
            self._write_error = error.strerror or str(error)
            if is_new:
                problem = f"{self.path} cannot be written ({self._write_error})"
                log.warning(f"{problem}; incidents wait in memory until it can")
        else:
            self._write_error = ""

    def counts(self) -> Counter[tuple[str, str]]:
        """The incidents of all ranks and restarts, by (cause, action)."""
        self._read_new_lines()
        unwritten = Counter((entry["cause"], entry["action"]) for entry in self._unwritten)
        return self._counts_in_file + unwritten

    def summary(self) -> str:
        """The table of counts that closes a run."""
        self.flush()
        rows = [f"  {count:6}  {cause:20}{action}" for (cause, action), count in sorted(self.counts().items())]
        if self._unwritten:
            rows.append(f"  {len(self._unwritten)} of them are missing from that file ({self._write_error})")
        if not rows:
            return "Incidents: none"
        return "\n".join([f"Incidents ({self.path}):", *rows])

    def _show(self, incident: Incident, step: int | None) -> None:
        """Print the first few incidents of each kind."""
        if incident.action is Action.STOP:  # the error that follows says it all
            return
        kind = (incident.cause, incident.action)
        self._counts_shown[kind] += 1
        if self._counts_shown[kind] > _MOST_SHOWN:
            return
        text = str(incident)
        if step is not None:
            text = f"step {step}: {text}"
        if self._counts_shown[kind] == _MOST_SHOWN:
            text += f"\n  (more of this kind go to {self.path} only)"
        log.warning(text)

    def _append(self, line: bytes) -> None:
        """Write the whole line, or nothing."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock, self.path.open("a+b", buffering=0) as file:
            size = file.tell()
            file.seek(max(0, size - 1))
            if file.read(1) not in (b"", b"\n"):  # a kill cut the last line short
                line = b"\n" + line
            try:
                while line:
                    written = file.write(line)
                    line = line[written:]
            except OSError:
                file.truncate(size)
                raise

    def _read_new_lines(self) -> None:
        """Take in what any rank has appended since the last look."""
        if not self.path.is_file() or self.path.stat().st_size <= self._bytes_read:
            return
        with self.path.open("rb") as file:
            file.seek(self._bytes_read)
            text = file.read()
        whole_lines = text[: text.rfind(b"\n") + 1]
        self._bytes_read += len(whole_lines)
        for entry in parse_lines(whole_lines):
            if not entry:
                continue
            self._counts_in_file[entry["cause"], entry["action"]] += 1
            if entry["cause"] in _ONCE_PER_FRAME:
                self._reported_frames.add((entry["cause"], entry["action"], *entry["frames"]))
