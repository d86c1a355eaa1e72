"""Restarts training when its process dies.

`pcdet train` is two processes. The parent starts a child with the same arguments, and waits. The child trains, and
resumes from the last checkpoint if there is one. Its exit status says whether it ended in good order, and after any
other end the parent starts another. The parent imports nothing heavy and touches no GPU, so it outlives whatever the
child dies of. It passes its signals on through the child's standard input.

Under torchrun or Slurm there is no parent of ours: a rank cannot be restarted without the others, so the launcher
restarts them all.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pcdet.cli import train
from pcdet.cli.reporting import INTERRUPTED, run_reporting_errors
from pcdet.errors import PcdetError

RESTART_NEEDED = 75  # EX_TEMPFAIL
_KILLED_BY = 128  # plus a signal's number, as shells report it
_FAILED = 1

# For each exit status of the command, the code with which a child that ends in good order reports it. Any other code
# is a death, even 1.
_CODE_OF_STATUS = {0: 0, _FAILED: 91, INTERRUPTED: 92, _KILLED_BY + signal.SIGTERM: 93}
_STATUS_OF_CODE = {code: status for status, code in _CODE_OF_STATUS.items()}

_HANDOVER_VARIABLE = "PCDET_SUPERVISOR"  # what the parent tells the child, as JSON
_STATUS_FILE_VARIABLE = "PCDET_STATUS_FILE"  # set by tools/scripts/launch.py: torchrun cannot be told an exit status
# The child takes over sys.path, because `-m pcdet` would import an OpenPCDet checkout in the working directory.
_CHILD_PROGRAM = (
    f"import json, os, sys; sys.path[:] = json.loads(os.environ['{_HANDOVER_VARIABLE}'])['path']; "
    "from pcdet.cli.commands import main_of_supervised_process as main; sys.exit(main())"
)
_IMPATIENT_AFTER = 1.0  # seconds; a later Ctrl-C ends the child at once


def run_training(args: argparse.Namespace, argv: Sequence[str]) -> int:
    """Run `pcdet train` under whichever supervisor there is, and return its exit status.

    Args:
        args: The parsed arguments.
        argv: The same as they were typed, for the child.
    """
    if _is_under_launcher(args):
        return _run_as_rank(args)
    if args.no_supervisor:
        return train_in_this_process(args)
    return _Parent(args, argv).run()


def train_in_this_process(args: argparse.Namespace) -> int:
    """Train, and turn whatever ends the run into an exit status."""
    from pcdet.runtime.faults import RestartNeeded

    try:
        return run_reporting_errors(args)
    except RestartNeeded as error:
        _print_error(f"error: {error}\n  Training goes on from its last checkpoint when restarted.")
        if args.supervised:
            os._exit(RESTART_NEEDED)  # a lost device can hang the interpreter's shutdown
        return RESTART_NEEDED
    except (Exception, SystemExit):
        if not args.supervised:
            raise  # for the debugger
        traceback.print_exc()
        return _FAILED


# Under a launcher


def _is_under_launcher(args: argparse.Namespace) -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("WORLD_SIZE", "1") != "1" or args.launcher != "none"


def _run_as_rank(args: argparse.Namespace) -> int:
    """Train as one of a launcher's ranks. After an orderly failure, keep the launcher from restarting it."""
    restarts_are_off = os.environ.get("TORCHELASTIC_MAX_RESTARTS") == "0"
    if restarts_are_off and os.environ.get("RANK") == "0" and not args.no_supervisor:
        _print_error("warning: nothing will restart a rank that dies; give torchrun --max-restarts=20")

    torchrun_restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    slurm_restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    args.supervised = not args.no_supervisor
    args.restarted = torchrun_restarts + slurm_restarts > 0

    status = train_in_this_process(args)
    if status != 0:
        _leave_status_for_launcher(status)
        if torchrun_restarts < int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
            os.kill(os.getppid(), signal.SIGTERM)  # torchrun would restart after any failure
    return status


def _leave_status_for_launcher(status: int) -> None:
    """The first rank to end makes the file, and the others leave it alone."""
    if _STATUS_FILE_VARIABLE not in os.environ:
        return
    with contextlib.suppress(OSError), Path(os.environ[_STATUS_FILE_VARIABLE]).open("x") as file:
        file.write(str(status))


# The child


def run_as_child(args: argparse.Namespace) -> int:
    """Train under a parent, and return the code that tells it the exit status."""
    handover = json.loads(os.environ.pop(_HANDOVER_VARIABLE))
    args.supervised = True
    args.restarted = handover["restarts"] > 0

    # The pipe is taken off standard input, so that nothing else reads the parent's messages.
    pipe_from_parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGINT, _interrupt_once)
    threading.Thread(target=_relay_signals, args=(pipe_from_parent,), daemon=True).start()

    try:
        status = train_in_this_process(args)
    except KeyboardInterrupt:  # while torch was being imported
        status = INTERRUPTED
    return _CODE_OF_STATUS.get(status, _CODE_OF_STATUS[_FAILED])


def _interrupt_once(*_: object) -> None:
    """Ctrl-C arrives twice: from the terminal, and from the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def _relay_signals(pipe: int) -> None:
    """Raise each signal whose number the parent sends. The pipe closes when the parent dies, and the child follows."""
    while message := os.read(pipe, 1):
        if hasattr(signal, "pthread_kill"):  # which also breaks off a read that the main thread is stalled in
            signal.pthread_kill(threading.main_thread().ident or 0, message[0])
        else:
            signal.raise_signal(message[0])
    os._exit(_FAILED)


# The parent


class _StopRequest(NamedTuple):
    """The first signal that the parent got, and when."""

    signal_number: int
    time: float


class _Parent:
    """Starts one child after another, until one ends in good order or the restarts are used up."""

    def __init__(self, args: argparse.Namespace, argv: Sequence[str]) -> None:
        self._args = args
        self._argv = argv
        self._max_restarts: int = args.max_restarts
        self._child: subprocess.Popen[bytes] | None = None
        self._stop_request: _StopRequest | None = None

    def run(self) -> int:
        """Supervise the run, and return its exit status."""
        previous_handlers = {}
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, self._on_signal)
        try:
            return self._supervise()
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def _supervise(self) -> int:
        for restarts in range(self._max_restarts + 1):
            code = self._run_child(restarts)
            if code in _STATUS_OF_CODE:
                return _STATUS_OF_CODE[code]
            if self._stop_request:
                return _KILLED_BY + self._stop_request.signal_number
            if restarts < self._max_restarts:
                death = _describe_death(code)
                _print_error(f"warning: training {death}; restart {restarts + 1} of {self._max_restarts}")
        self._give_up(code)
        return _FAILED

    def _run_child(self, restarts: int) -> int:
        """Start a child, and return its exit code."""
        handover = json.dumps({"path": sys.path, "restarts": restarts})
        environment = os.environ | {_HANDOVER_VARIABLE: handover}
        command = [sys.executable, "-c", _CHILD_PROGRAM, *self._argv]
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, env=environment) as child:
            self._child = child
            if self._stop_request:  # it came while there was no child
                child.kill()
            return child.wait()

    def _give_up(self, code: int) -> None:
        fix = "run it with --no_supervisor under `python -X faulthandler`, which shows where it dies"
        with contextlib.suppress(PcdetError):
            incident_log = train.record_last_death(self._args)
            if incident_log:
                fix = f"see {incident_log} for where it died. The same command goes on from the last checkpoint"
        problem = f"training {_describe_death(code)}, and its {self._max_restarts} restarts are used up"
        _print_error(f"error: {problem}\n  fix: {fix}")

    def _on_signal(self, number: int, _: object) -> None:
        """Pass the signal on, so that the child saves and ends. A second Ctrl-C does not wait for that."""
        if self._stop_request is None:
            self._stop_request = _StopRequest(number, time.monotonic())
        if self._child is None or self._child.stdin is None:
            return

        if number == signal.SIGINT and time.monotonic() - self._stop_request.time > _IMPATIENT_AFTER:
            self._child.kill()
            return
        with contextlib.suppress(OSError, ValueError):  # the child has just ended
            self._child.stdin.write(bytes([number]))


def _describe_death(code: int) -> str:
    if code < 0:
        return f"died of signal {-code} ({signal.strsignal(-code)})"
    if code == RESTART_NEEDED:
        return "needs a new process"
    return f"died or hung (exit status {code})"


def _print_error(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
