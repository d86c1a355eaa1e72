"""Output that a full disk or a closed pipe must not end a run for: the standard streams, logs and curves."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

_LARGEST_BACKLOG = 64 << 20  # bytes that wait in memory, for each file
_listeners: list[Callable[[str], None]] = []


@contextmanager
def reporting_failed_writes(listener: Callable[[str], None]) -> Iterator[None]:
    """Within the block, `listener` alone is told of each output that stops working."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


class Outage:
    """Whether an output is failing. It is reported when it begins to, and not at every write.

    Attributes:
        error: Why the latest write failed, or None if it succeeded.
    """

    def __init__(self, name: object) -> None:
        self._name = name
        self.error: OSError | None = None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Run a write, and swallow its `OSError`."""
        try:
            yield
        except OSError as error:
            is_new = self.error is None
            self.error = error.with_traceback(None)
            if is_new and _listeners:
                _listeners[-1](f"{self._name} cannot be written ({error.strerror})")
        else:
            self.error = None


class GrowingFile:
    """A file that is only appended to. What does not fit on the disk waits in memory until the next `flush`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._backlog = bytearray()
        self._outage = Outage(path)

    def write(self, record: bytes) -> None:
        """Past the backlog's limit records are dropped, each of them whole."""
        if len(self._backlog) < _LARGEST_BACKLOG:
            self._backlog += record

    def flush(self) -> None:
        """Write as much of the backlog as the disk takes."""
        with self._outage.attempt():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                while self._backlog:
                    written = file.write(self._backlog)
                    del self._backlog[:written]


class ForgivingStream:
    """Stands in for standard output or error, and drops the text that cannot be written."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream = stream
        self.outage = Outage(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """Lines go out at once, so that a write that succeeds means that the stream works."""
        if "\n" not in text:
            with suppress(OSError):
                self._stream.write(text)
            return len(text)
        with self.outage.attempt():
            self._stream.write(text)
            self._stream.flush()
        return len(text)

    def flush(self) -> None:
        """Flush, if that is possible."""
        with suppress(OSError):
            self._stream.flush()

    def drain(self) -> None:
        """Empty the buffer. Python would try it again on exit, and replace the exit status with 120."""
        try:
            self._stream.flush()
        except OSError:
            with suppress(OSError), _sent_nowhere(self._stream.fileno()):
                self._stream.flush()


@contextmanager
def forgiving_standard_streams() -> Iterator[ForgivingStream]:
    """Within the block no `print` raises, not even a plugin's. Yields standard output."""
    original_output = sys.stdout
    original_errors = sys.stderr
    with Path(os.devnull).open("w") as nowhere:  # a stream that was closed at the start is None
        output = ForgivingStream(sys.stdout or nowhere, "standard output")
        errors = ForgivingStream(sys.stderr or nowhere, "standard error")
        sys.stdout = output
        sys.stderr = errors
        try:
            yield output
        finally:
            sys.stdout = original_output
            sys.stderr = original_errors
            output.drain()
            errors.drain()


@contextmanager
def _sent_nowhere(descriptor: int) -> Iterator[None]:
    """Within the block, what is written to the file descriptor is discarded."""
    original = os.dup(descriptor)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, descriptor)
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)
        os.close(nowhere)
