"""Logging and progress: a bar on a terminal, plain lines when the output is piped."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from pcdet.streams import GrowingFile, reporting_failed_writes

T = TypeVar("T")
log = logging.getLogger("pcdet")

_SECONDS_BETWEEN_LINES = 30.0
_MOST_EARLY_WARNINGS = 100


class _TerminalHandler(logging.Handler):
    """Prints information to standard output, and warnings and errors to standard error."""

    def __init__(self) -> None:
        super().__init__()
        self._early_warnings: list[logging.LogRecord] = []
        self._is_early = True

    def take_early_warnings(self) -> list[logging.LogRecord]:
        """The warnings from before the first call. Later calls give none."""
        records = self._early_warnings
        self._early_warnings = []
        self._is_early = False
        return records

    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up each time, because a progress bar swaps them to keep text above it.
        if record.levelno < logging.WARNING:
            print(record.getMessage(), flush=True)
        else:
            print(f"{record.levelname.lower()}: {record.getMessage()}", file=sys.stderr, flush=True)
            if self._is_early and len(self._early_warnings) < _MOST_EARLY_WARNINGS:
                self._early_warnings.append(record)


class _FileHandler(logging.Handler):
    """Appends to a file. Lines that a full disk refuses are written once there is room."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = GrowingFile(path)

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{self.format(record)}\n"
        self._file.write(line.encode(errors="backslashreplace"))
        self._file.flush()


@contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    previous_level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
        handler.close()


@contextmanager
def log_to_terminal() -> Iterator[None]:
    """Within the block, print the log, and warn of any output that stops working."""
    with _logging_to(_TerminalHandler()), reporting_failed_writes(log.warning):
        yield


@contextmanager
def log_to_file(folder: Path, prefix: str, suffix: str = ".log") -> Iterator[None]:
    """Within the block, copy the log to `<folder>/<prefix>_<date and time><suffix>`.

    A command's first file begins with the warnings that came before it, such as those about the config.
    """
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    handler = _FileHandler(folder / f"{prefix}_{timestamp}{suffix}")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s"))
    for terminal in log.handlers:
        if isinstance(terminal, _TerminalHandler):
            for record in terminal.take_early_warnings():
                handler.handle(record)
    with _logging_to(handler):
        yield


class ProgressBar:
    """Counts steps and shows the time left. Use it in a `with` block.

    On a terminal it is a bar. When the output is piped it logs a line every half minute.

    Args:
        title: What is being done.
        total: The number of steps in all.
        done: The steps that were done before, as in a resumed run. They do not count towards the pace.
        steps_between_lines: When piped, also log a line after every so many steps.
    """

    def __init__(self, title: str, total: int, done: int = 0, steps_between_lines: int | None = None) -> None:
        self._title = title
        self._total = total
        self._done = done
        self._done_at_start = done
        self._steps_between_lines = steps_between_lines
        self._start_time = time.monotonic()
        self._last_line_time = self._start_time
        self._bar = None
        if sys.stdout.isatty() and log.isEnabledFor(logging.INFO):
            from rich import progress

            text = progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(progress.BarColumn(20), text, transient=True, refresh_per_second=2)
            self._task = self._bar.add_task(title, total=total, completed=done)

    def __enter__(self) -> "ProgressBar":
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, note: str = "") -> None:
        """Count one step. `note`, such as the latest loss, is shown beside the count."""
        self._done += 1
        now = time.monotonic()
        text = self._describe(note, now)
        if self._bar:
            self._bar.update(self._task, completed=self._done, description=text)
        elif self._is_line_due(now):
            self._last_line_time = now
            log.info(text)

    def _describe(self, note: str, now: float) -> str:
        seconds_per_step = (now - self._start_time) / (self._done - self._done_at_start)
        time_left = timedelta(seconds=round(seconds_per_step * (self._total - self._done)))
        parts = [f"{self._title} {self._done}/{self._total}", note, f"{time_left} left"]
        return "  ".join(part for part in parts if part)

    def _is_line_due(self, now: float) -> bool:
        if self._steps_between_lines and self._done % self._steps_between_lines == 0:
            return True
        return now - self._last_line_time >= _SECONDS_BETWEEN_LINES


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """Yield `items`, of which there are `total`, and show the progress."""
    with ProgressBar(title, total) as progress:
        for item in items:
            yield item
            progress.advance()
