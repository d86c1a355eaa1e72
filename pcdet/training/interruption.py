"""Ctrl-C and SIGTERM, held back until the step at hand is complete."""

import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Interrupted(BaseException):
    """The run was asked to stop, and has saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.exit_status = 128 + signal_number


class _Abandoned(BaseException):
    """Breaks off a wait."""


class Interruption:
    """Inside its `with` block, the two signals only set `signal_number`.

    With `ends_process` they stay harmless afterwards: a launcher signals all ranks as soon as the first has exited.
    """

    def __init__(self, ends_process: bool = False) -> None:
        self.signal_number: int | None = None
        self._ends_process = ends_process
        self._previous: dict[int, Any] = {}
        self._may_abandon = False

    def __enter__(self) -> "Interruption":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_IGN if self._ends_process else handler)

    @property
    def requested(self) -> bool:
        return self.signal_number is not None

    def unless_requested(self, wait: Callable[[], T]) -> T | None:
        """Call `wait`, which may stall for ever and changes nothing that is saved. A signal ends it with None."""
        try:
            self._may_abandon = True
            result = None if self.requested else wait()
            self._may_abandon = False
            return result
        except BaseException:
            self._may_abandon = False
            if self.requested:  # a library may have turned `_Abandoned` into an error of its own
                return None
            raise

    def exception(self) -> Interrupted:
        return Interrupted(self.signal_number or signal.SIGTERM)  # perhaps only another rank got the signal

    def _note(self, number: int, _: object) -> None:
        self.signal_number = self.signal_number or number
        if self._may_abandon:
            self._may_abandon = False
            raise _Abandoned
