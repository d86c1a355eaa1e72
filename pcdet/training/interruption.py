"""Ctrl-C and SIGTERM, held back until the step at hand is complete."""

import signal
import threading
from typing import Any


class Interrupted(BaseException):
    """The run was asked to stop, and has saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.exit_status = 128 + signal_number


class Interruption:
    """Inside its `with` block, the two signals only set `signal_number`."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Interruption":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        self.signal_number = self.signal_number or number

    @property
    def requested(self) -> bool:
        return self.signal_number is not None

    def exception(self) -> Interrupted:
        return Interrupted(self.signal_number or signal.SIGTERM)  # perhaps only another rank got the signal
