"""Restarts training when its process dies. Meanwhile the parent imports nothing heavy, and touches no GPU."""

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

from pcdet.cli import train
from pcdet.cli.reporting import INTERRUPTED, run_reporting_errors
from pcdet.errors import PcdetError

# A child that ends in good order exits with one of these. Any other status is a death, even 1.
_ORDERLY = {0: 0, 1: 91, INTERRUPTED: 92, 128 + signal.SIGTERM: 93}
RESTART_NEEDED = 75  # EX_TEMPFAIL
_VARIABLE = "PCDET_SUPERVISOR"
_STATUS_FILE = "PCDET_STATUS_FILE"  # set by tools/scripts/launch.py, since torchrun cannot be told an exit status
# The child takes over sys.path, because `-m pcdet` would import an OpenPCDet checkout in the working directory.
_BOOTSTRAP = (
    f"import json, os, sys; sys.path[:] = json.loads(os.environ['{_VARIABLE}'])['path']; "
    "from pcdet.cli.commands import main_of_supervised_process as main; sys.exit(main())"
)
_IMPATIENT_AFTER = 1.0  # seconds; a later Ctrl-C ends the child at once


def run_training(args: argparse.Namespace, argv: Sequence[str]) -> int:
    """Under a launcher, that is the supervisor: a rank cannot be restarted without the others."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env or env.get("WORLD_SIZE", "1") != "1" or args.launcher != "none":
        if (env.get("TORCHELASTIC_MAX_RESTARTS"), env.get("RANK")) == ("0", "0") and not args.no_supervisor:
            _say("warning: nothing will restart a rank that dies; give torchrun --max-restarts=20")
        restarts = int(env.get("TORCHELASTIC_RESTART_COUNT", 0))
        args.supervised, args.restarted = not args.no_supervisor, restarts + int(env.get("SLURM_RESTART_COUNT", 0)) > 0
        status = _train(args)
        if status and _STATUS_FILE in env:
            with contextlib.suppress(OSError), Path(env[_STATUS_FILE]).open("x") as file:  # the first rank to end
                file.write(str(status))
        if status and restarts < int(env.get("TORCHELASTIC_MAX_RESTARTS", 0)):
            os.kill(os.getppid(), signal.SIGTERM)  # torchrun would restart after any failure
        return status
    return _train(args) if args.no_supervisor else _Parent(args, argv).run()


def run_as_child(args: argparse.Namespace) -> int:
    args.supervised, args.restarted = True, json.loads(os.environ.pop(_VARIABLE))["restarts"] > 0
    from_parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGINT, _interrupt_once)
    threading.Thread(target=_obey_parent, args=(from_parent,), daemon=True).start()
    try:
        return _ORDERLY.get(_train(args), _ORDERLY[1])
    except KeyboardInterrupt:  # while torch was being imported
        return _ORDERLY[INTERRUPTED]


def _interrupt_once(*_: object) -> None:
    """Ctrl-C arrives twice: from the terminal, and from the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def _obey_parent(pipe: int) -> None:
    """The parent sends the number of each signal that it gets. The pipe closes when it dies."""
    while message := os.read(pipe, 1):
        if hasattr(signal, "pthread_kill"):  # which also breaks off a read that the main thread is stalled in
            signal.pthread_kill(threading.main_thread().ident or 0, message[0])
        else:
            signal.raise_signal(message[0])
    os._exit(1)


def _train(args: argparse.Namespace) -> int:
    from pcdet.runtime.faults import RestartNeeded

    try:
        return run_reporting_errors(args)
    except RestartNeeded as error:
        print(
            f"error: {error}\n  Training goes on from its last checkpoint when restarted.", file=sys.stderr, flush=True
        )
        if args.supervised:
            os._exit(RESTART_NEEDED)  # a lost device can hang the interpreter's shutdown
        return RESTART_NEEDED
    except (Exception, SystemExit):
        if not args.supervised:
            raise  # for the debugger
        traceback.print_exc()
        return 1


class _Parent:
    def __init__(self, args: argparse.Namespace, argv: Sequence[str]) -> None:
        self._args = args
        self._argv = argv
        self._max_restarts: int = args.max_restarts
        self._child: subprocess.Popen[bytes] | None = None
        self._stop: tuple[int, float] | None = None  # the first signal, and when it came

    def run(self) -> int:
        previous = {number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            return self._supervise()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _supervise(self) -> int:
        meanings = {code: status for status, code in _ORDERLY.items()}
        for restarts in range(self._max_restarts + 1):
            code = self._run_child(restarts)
            if code in meanings:
                return meanings[code]
            if self._stop:
                return 128 + self._stop[0]
            if restarts < self._max_restarts:
                _say(f"warning: training {_describe(code)}; restart {restarts + 1} of {self._max_restarts}")
        fix = "run it with --no_supervisor under `python -X faulthandler`, which shows where it dies"
        with contextlib.suppress(PcdetError):
            if incidents := train.record_last_death(self._args):
                fix = f"see {incidents} for where it died. The same command goes on from the last checkpoint"
        _say(f"error: training {_describe(code)}, and its {self._max_restarts} restarts are used up\n  fix: {fix}")
        return 1

    def _run_child(self, restarts: int) -> int:
        env = os.environ | {_VARIABLE: json.dumps({"path": sys.path, "restarts": restarts})}
        command = [sys.executable, "-c", _BOOTSTRAP, *self._argv]
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, env=env) as self._child:
            if self._stop:  # it came while there was no child
                self._child.kill()
            return self._child.wait()

    def _on_signal(self, number: int, _: object) -> None:
        self._stop = self._stop or (number, time.monotonic())
        if self._child is None or self._child.stdin is None:
            return
        if number == signal.SIGINT and time.monotonic() - self._stop[1] > _IMPATIENT_AFTER:
            self._child.kill()
            return
        try:
            self._child.stdin.write(bytes([number]))
        except (OSError, ValueError):  # it has just ended
            return


def _describe(code: int) -> str:
    if code < 0:
        return f"died of signal {-code} ({signal.strsignal(-code)})"
    return "needs a new process" if code == RESTART_NEEDED else f"died or hung (exit status {code})"


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
