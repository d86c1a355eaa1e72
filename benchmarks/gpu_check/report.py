"""Runs the parts within their time limits, and keeps the report up to date."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.workbench import Failed, Skipped, Workbench


class Part(NamedTuple):
    """One question about the GPU.

    Attributes:
        check: Raises `Failed` or `Skipped` unless it passes. It may return a remark on what it has left out.
        seconds: Its time limit.
    """

    check: Callable[[Workbench], str | None]
    seconds: float

    @property
    def name(self) -> str:
        """In the report, and for `--parts`."""
        return self.check.__name__


@dataclass
class _Entry:
    """What the report says about a part."""

    part: Part
    outcome: str = "not started"
    seconds: float = 0
    printed: str = ""

    @property
    def row(self) -> str:
        return f"| {self.part.name} | {self.seconds:.0f} of {self.part.seconds:.0f} | {self.outcome} |"


def run_parts(parts: Sequence[Part], chosen: Collection[str], bench: Workbench, seconds: float, report: Path) -> bool:
    """Runs the parts in turn.

    Args:
        parts: All of them, since the report names also those that do not run.
        chosen: The names of those to run.
        bench: Runs their processes.
        seconds: The limit for all together.
        report: The Markdown file to write. It is rewritten around each part, so an interrupted check leaves one too.

    Returns:
        Whether no part has failed.
    """
    deadline = time.monotonic() + seconds
    entries = [_Entry(part) for part in parts]
    for entry in entries:
        started = time.monotonic()
        if entry.part.name not in chosen:
            entry.outcome = "skipped: it was not asked for"
        elif started >= deadline:
            entry.outcome = "FAILED: no time was left; run it alone with --parts"
        else:
            entry.outcome = "started, and did not end"
            _write(report, entries, bench.rehearse)
            bench.begin_part(min(started + entry.part.seconds, deadline))
            entry.outcome = _outcome(entry.part, bench)
            entry.seconds = time.monotonic() - started
            entry.printed = bench.printed
        _write(report, entries, bench.rehearse)
        print(entry.row, flush=True)
    return not any(entry.outcome.startswith("FAILED") for entry in entries)


def _outcome(part: Part, bench: Workbench) -> str:
    try:
        remark = part.check(bench)
    except Skipped as error:
        return f"skipped: {error}"
    except Failed as error:
        return f"FAILED: {error}"
    except Exception as error:  # the later parts are still worth having
        return f"FAILED: {error!r}"
    if remark:
        return f"passed, {remark}"
    return "passed"


def _write(report: Path, entries: Sequence[_Entry], rehearse: bool) -> None:
    heading = "# GPU check"
    if rehearse:
        heading = "# Rehearsal of the GPU check: no GPU ran, and its times mean nothing"
    lines = [heading, "", "| Part | Seconds | Result |", "|---|---|---|", *(entry.row for entry in entries)]
    for entry in entries:
        if entry.printed:
            lines += ["", f"## {entry.part.name}", "", str(entry.part.check.__doc__), "", f"```\n{entry.printed}```"]
    report.write_text("\n".join([*lines, ""]), encoding="utf-8")
