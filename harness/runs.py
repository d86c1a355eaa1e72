"""Runs the real commands on the tiny config, in this process or in new ones."""

import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from harness.faults import Faults
from pcdet.cli import main, supervisor
from pcdet.cli.commands import parse
from pcdet.config import load_config
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.experiment import Experiment

SUPPORT = Path(__file__).parent
ROOT, TINY = SUPPORT.parent, SUPPORT / "tiny.yaml"
TINY_DRIVES = SUPPORT / "tiny_drives.yaml"
TRAIN = sys.executable, ROOT / "tools" / "train.py"
BEVFUSION, MSMDFUSION = (ROOT / "cfgs" / "simulated" / f"{name}_small.yaml" for name in ("bevfusion", "msmdfusion"))
# Few enough for Triton's interpreter. More pairs may follow.
FEW_VOXELS = (
    *("--set", "DATA_CONFIG.DATA_PROCESSOR.2.MAX_NUMBER_OF_VOXELS", "{train: 20, test: 20}"),
    *("MODEL.POST_PROCESSING.NMS_CONFIG.NMS_PRE_MAXSIZE", 40),
)
PATIENCE = 300  # seconds; only a hang takes this long


class Result(NamedTuple):
    status: int
    output: str  # both streams, in order


def pcdet(*arguments):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        status = main([str(argument) for argument in arguments])
    return Result(status, printed.getvalue())


def tiny_experiment(root, config=TINY, **overrides):
    """A keyword's double underscores stand for dots."""
    pairs = [(key.replace("__", "."), str(value)) for key, value in overrides.items()]
    return Experiment(load_config(config, [("DATA_CONFIG.DATA_PATH", str(root)), *pairs]), config)


def drives_experiment(root, **overrides):
    return tiny_experiment(root, TINY_DRIVES, **overrides)


def tiny_batch(root, frames=4, training=True):
    return tiny_experiment(root).samples(training).load(Request(0, range(frames))).batch


def same_tensors(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Runner:
    def __init__(self, data, folder):
        self.data, self.folder, self.output, self.processes = data, folder, folder / "run", []

    def move_on(self, name):
        """To another output folder, with the counts of the faults started anew."""
        self.folder /= name
        self.folder.mkdir()
        self.output = self.folder / "run"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            if process.poll() is None:
                process.terminate()  # torchrun passes this on to its ranks
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(40)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def arguments(self, *more):
        data = "--set", "DATA_CONFIG.DATA_PATH", self.data
        return [str(item) for item in ("--cfg", TINY, "--device", "cpu", "--output_dir", self.output, *data, *more)]

    def train(self, *more, faults=(), validate=False):
        """In this process."""
        injected = Faults(faults, self.folder)
        try:
            return pcdet("train", "--no_supervisor", *["--no_validation"] * (not validate), *self.arguments(*more))
        finally:
            injected.remove()

    def restart(self, *more, faults=(), validate=False):
        """In this process, as a supervisor would after a death."""
        arguments = ["train", *["--no_validation"] * (not validate), *self.arguments(*more)]
        args = parse(arguments)
        args.restarted = True
        printed = io.StringIO()
        injected = Faults(faults, self.folder)
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                return Result(supervisor.train_in_this_process(args), printed.getvalue())
        finally:
            injected.remove()

    def supervise(self, *more, between=lambda: None, **options):
        """`train`, then `restart` for as long as a new process is asked for. Returns the result of each."""
        results = [self.train(*more, **options)]
        while results[-1].status == supervisor.RESTART_NEEDED and len(results) <= 20:
            between()
            results.append(self.restart(*more, **options))
        return results

    def start(self, *more, faults=(), validate=False, command=TRAIN, env=None):
        """In a process group of its own."""
        plugin = "--plugin", SUPPORT / "faults.py"
        arguments = [*["--no_validation"] * (not validate), *self.arguments(*plugin, *more)]
        env = (
            os.environ
            | {"FAULT_PLAN": json.dumps(faults), "FAULT_FOLDER": str(self.folder), "PYTHON": sys.executable}
            | (env or {})
        )
        with (self.folder / f"printed_{len(self.processes)}").open("w") as printed:
            options = {"stdout": printed, "stderr": printed, "cwd": self.folder, "start_new_session": True}
            self.processes.append(subprocess.Popen([*map(str, command), *arguments], env=env, **options))
        return self.processes[-1]

    def printed(self, process):
        return (self.folder / f"printed_{self.processes.index(process)}").read_text()

    def finish(self, process):
        return Result(process.wait(PATIENCE), self.printed(process))

    def run(self, *more, **options):
        return self.finish(self.start(*more, **options))

    def findings(self):
        """Of `pcdet check`: the frames of each kind."""
        report = self.folder / "findings.json"
        data = "--set", "DATA_CONFIG.DATA_PATH", self.data
        pcdet("check", "--cfg", TINY, "--output_dir", self.output, "--json", report, *data)
        return {own["kind"]: own["frames"] for own in json.loads(report.read_text())["findings"]}

    def incidents(self):
        path = self.output / "incidents.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def actions(self):
        return [(incident["cause"], incident["action"]) for incident in self.incidents()]

    def checkpoint(self, name="checkpoint_epoch_3"):
        return torch.load(self.output / "ckpt" / f"{name}.pth", weights_only=True)

    def weights(self, name="checkpoint_epoch_3"):
        return self.checkpoint(name)["model_state"]
