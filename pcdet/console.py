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


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up each time, because a progress bar swaps them to keep text above it.
        if record.levelno < logging.WARNING:
            print(record.getMessage(), flush=True)
        else:
            print(f"{record.levelname.lower()}: {record.getMessage()}", file=sys.stderr, flush=True)


class _FileHandler(logging.Handler):
    """Lines that a full disk refuses are written once there is room."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = GrowingFile(path)

    def emit(self, record: logging.LogRecord) -> None:
        self._file.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        self._file.flush()


@contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        handler.close()


@contextmanager
def log_to_terminal() -> Iterator[None]:
    with _logging_to(_TerminalHandler()), reporting_failed_writes(log.warning):
        yield


@contextmanager
def log_to_file(folder: Path, prefix: str, suffix: str = ".log") -> Iterator[None]:
    """Copy the log to `<folder>/<prefix>_<date and time><suffix>`."""
    handler = _FileHandler(folder / f"{prefix}_{time.strftime('%Y%m%d-%H%M%S')}{suffix}")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s"))
    with _logging_to(handler):
        yield


class ProgressBar:
    """Counts steps up to `total` and shows the time left. Use it in a `with` block.

    When piped it logs a line every half minute, and every `steps_between_lines` steps if that is given.
    """

    def __init__(self, title: str, total: int, done: int = 0, steps_between_lines: int | None = None) -> None:
        self._title, self._total, self._done, self._done_before = title, total, done, done
        self._steps_between_lines = steps_between_lines
        self._started = self._last_line = time.monotonic()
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
        self._done += 1
        now = time.monotonic()
        left = (now - self._started) / (self._done - self._done_before) * (self._total - self._done)
        parts = (f"{self._title} {self._done}/{self._total}", note, f"{timedelta(seconds=round(left))} left")
        text = "  ".join(filter(None, parts))
        if self._bar:
            self._bar.update(self._task, completed=self._done, description=text)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES or (
            self._steps_between_lines and self._done % self._steps_between_lines == 0
        ):
            self._last_line = now
            log.info(text)


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """Yield `items`, showing progress."""
    with ProgressBar(title, total) as progress:
        for item in items:
            yield item
            progress.advance()
