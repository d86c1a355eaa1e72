"""The metric and start-up, with warm caches."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.inputs import SECOND, Inputs
from benchmarks.speed.measure import Figure, Runs, time_alone
from pcdet.evaluation.kitti.files import evaluate_folders
from pcdet.training.checkpointing.run_folder import state_folder
from pcdet.training.diagnostics.heartbeat import read_progress

_PCDET = (sys.executable, "-m", "pcdet")


def metric(inputs: Inputs) -> Iterator[Figure]:
    """The KITTI metric, as a function and as a command, if there are results to score."""
    if not inputs.kitti_results:
        return
    labels, detections = inputs.kitti_results
    times = time_alone(partial(evaluate_folders, labels, detections, None, None), inputs.rounds)
    frames = len(list(detections.glob("*.txt")))
    yield Figure(f"The KITTI metric on {frames:,} frames, files read included", times.scaled(1e-3), "s", at_most=4)

    seconds = _command_seconds(inputs.few_rounds, "evaluate", "--labels", labels, "--predictions", detections)
    yield Figure("The same as `pcdet evaluate`, which first imports torch and numba", seconds, "s")


def start_up(inputs: Inputs) -> Iterator[Figure]:
    """How long a user waits for the help, and for training to begin."""
    yield Figure("`pcdet --help`", _command_seconds(inputs.rounds, "--help"), "s", at_most=0.3)

    _seconds_to_first_step(inputs)  # warms the caches
    seconds = Runs(_seconds_to_first_step(inputs) for _ in range(inputs.few_rounds))
    yield Figure("`pcdet train`, until its first step begins", seconds, "s", at_most=10)


def _command_seconds(rounds: int, *arguments: object) -> Runs:
    command = [*_PCDET, *map(str, arguments)]
    job = partial(subprocess.run, command, check=True, capture_output=True)
    return time_alone(job, rounds).scaled(1e-3)


def _seconds_to_first_step(inputs: Inputs) -> float:
    with tempfile.TemporaryDirectory() as output:
        arguments = ["train", "--cfg", str(SECOND), "--device", "cpu", "--output_dir", output]
        arguments += ["--set", "DATA_CONFIG.DATA_PATH", str(inputs.kitti)]
        start = time.perf_counter()
        with subprocess.Popen([*_PCDET, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            while run.poll() is None:
                if _has_begun_a_step(Path(output)):
                    seconds = time.perf_counter() - start
                    run.kill()  # the child ends with its supervisor
                    return seconds
                time.sleep(0.05)
    raise SystemExit(f"pcdet {' '.join(arguments)} ended with {run.returncode}")


def _has_begun_a_step(output: Path) -> bool:
    """A rank's heartbeat counts the batch's voxels once that is loaded."""
    progress_by_rank = read_progress(state_folder(output))
    return any(progress.voxels for progress in progress_by_rank.values())
