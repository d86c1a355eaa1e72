"""What the parts share: processes that end on time, and the scenes to train on.

Everything that touches the GPU runs in a process of its own, because one part kills the GPU's context on purpose.
"""

import contextlib
import importlib.util
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[2]

# pcdet's dependencies, each with the module that it installs. The parts that train are skipped if one is missing.
FOR_TRAINING = {
    "charset-normalizer": "charset_normalizer",
    "defusedxml": "defusedxml",
    "easydict": "easydict",
    "filelock": "filelock",
    "matplotlib": "matplotlib",
    "numba": "numba",
    "numpy": "numpy",
    "pillow": "PIL",
    "platformdirs": "platformdirs",
    "protobuf": "google",
    "pydantic": "pydantic",
    "python-neo-lzf": "lzf",
    "pyyaml": "yaml",
    "rich": "rich",
    "scipy": "scipy",
    "tensorboard": "tensorboard",
    "torch": "torch",
}
ONLY_FOR_WAYMO = ("google-crc32c", "zlib-ng")  # the other dependencies, which no part imports

Command = Sequence[object]  # a module, and its arguments


class Failed(Exception):
    """A part did not do what it should."""


class Skipped(Exception):
    """A part cannot run on this machine."""


def expect(condition: bool, otherwise: str) -> None:
    """Fails the part unless the condition holds."""
    if not condition:
        raise Failed(otherwise)


def missing_packages() -> list[str]:
    """Those that training needs, and that are not installed."""
    return [package for package, module in FOR_TRAINING.items() if importlib.util.find_spec(module) is None]


class Workbench:
    """Runs a part's processes, and collects what they print.

    Args:
        folder: For the simulated scenes and the trainings' files.
        rehearse: Whether to run on the CPU, small, with the kernels under Triton's interpreter.
        kitti: Real scans for the timings, if there are any.

    Attributes:
        device: `cuda`, or `cpu` in a rehearsal.
        printed: What the part's processes have printed so far.
    """

    def __init__(self, folder: Path, rehearse: bool, kitti: Path | None = None) -> None:
        self.folder = folder
        self.rehearse = rehearse
        self.kitti = kitti
        self.printed = ""
        self._deadline = math.inf
        self._env = os.environ | {"PCDET_BACKEND": "cuda", "PYTHONUNBUFFERED": "1", "TRITON_INTERPRET": "0"}
        self.device = "cuda"
        if rehearse:
            self.device = "cpu"
            self._env["TRITON_INTERPRET"] = "1"
            self._env["OMP_NUM_THREADS"] = "1"  # spconv's CPU build needs it

    def begin_part(self, deadline: float) -> None:
        """From now on, processes are ended at this `time.monotonic()`."""
        self._deadline = deadline
        self.printed = ""

    def run(self, *commands: Command, env: Mapping[str, str] | None = None) -> None:
        """Runs Python modules side by side. Fails unless all end well and in time, on the GPU's kernels alone."""
        processes = []
        with contextlib.ExitStack() as stack:
            for command in commands:
                log = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace"))
                processes.append(self._start(command, log, env or {}))
                stack.callback(self._finish, processes[-1], log)
            for process in processes:
                self._wait(process)
        for process in processes:
            expect(process.returncode == 0, f"it exited with {process.returncode}")
        expect("back to the" not in self.printed, "an operator fell back to plain torch")

    def scenes(self, name: str) -> Path:
        """The simulated scenes named `few` or `demo`. Every part that trains begins here, so may be skipped here."""
        missing = missing_packages()
        if missing:
            raise Skipped(f"it needs {', '.join(missing)}; run `make setup`")
        if not (self.folder / name / "ImageSets").exists():
            self.run(self.simulation(name))
        return self.folder / name

    def simulation(self, name: str) -> Command:
        """The command that writes those scenes."""
        command = ["pcdet", "simulate", self.folder / name]
        if name == "few":
            return [*command, "--train", 8, "--val", 1]
        if self.rehearse:
            return [*command, "--train", 2, "--val", 1]
        return command

    def _start(self, command: Command, log: IO[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        arguments = [sys.executable, "-m", *map(str, command)]
        return subprocess.Popen(
            arguments, env=self._env | dict(env), cwd=ROOT, stdout=log, stderr=log, start_new_session=True
        )

    def _wait(self, process: subprocess.Popen[bytes]) -> None:
        timeout = None
        if math.isfinite(self._deadline):
            timeout = max(0, self._deadline - time.monotonic())
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise Failed("it ran out of time; --patience gives it more") from None

    def _finish(self, process: subprocess.Popen[bytes], log: IO[str]) -> None:
        """Ends the process and its children if it still runs, and keeps what it has printed."""
        if process.poll() is None:
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        self.printed += log.read()
