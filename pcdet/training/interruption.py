"""Ctrl-C and SIGTERM, held back until the step at hand is complete."""

import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Interrupted(BaseException):
    """The run was asked to stop, and has saved.

    Attributes:
        exit_status: what a shell expects of a process that the signal has ended.
    """

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.exit_status = 128 + signal_number


class _WaitAbandoned(BaseException):
    """Raised by the signal's handler, to break off a wait."""


class Interruption:
    """Inside its `with` block, the two signals only set `signal_number`, and the loop stops when it is safe to.

    Args:
        ends_process: whether the signals stay harmless after the block too. A launcher signals all ranks as soon as
            the first has exited.

    Attributes:
        signal_number: of the first signal, or None if none has come.
    """

    def __init__(self, ends_process: bool = False) -> None:
        self.signal_number: int | None = None
        self._ends_process = ends_process
        self._previous_handlers: dict[int, Any] = {}
        self._is_waiting = False

    def __enter__(self) -> "Interruption":
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            if self._ends_process:
                signal.signal(number, signal.SIG_IGN)
            else:
                signal.signal(number, handler)

    @property
    def requested(self) -> bool:
        """Whether a signal has come."""
        return self.signal_number is not None

    def unless_requested(self, wait: Callable[[], T]) -> T | None:
        """Call `wait`, which may stall for ever and changes nothing that is saved. A signal ends it with None."""
        result = None
        try:
            self._is_waiting = True
            if not self.requested:
                result = wait()
            self._is_waiting = False
            return result
        except BaseException:
            self._is_waiting = False
            if self.requested:  # a library may have turned `_WaitAbandoned` into an error of its own
                return None
            raise

    def exception(self) -> Interrupted:
        """What to raise once the run has saved."""
        return Interrupted(self.signal_number or signal.SIGTERM)  # perhaps only another rank got the signal

    def _on_signal(self, number: int, _frame: object) -> None:
        if self.signal_number is None:
            self.signal_number = number
        if self._is_waiting:
            self._is_waiting = False
            raise _WaitAbandoned
