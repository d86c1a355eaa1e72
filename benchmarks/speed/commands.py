"""The metric and start-up, with warm caches."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.inputs import SECOND, Inputs
from benchmarks.speed.measure import Figure, Runs, alternate
from pcdet.evaluation.kitti.files import evaluate_folders
from pcdet.training.checkpointing.run_folder import state_folder

_PCDET = sys.executable, "-m", "pcdet"


def metric(inputs: Inputs) -> Iterator[Figure]:
    if inputs.kitti_results:
        labels, detections = inputs.kitti_results
        times = alternate({"": partial(evaluate_folders, labels, detections, None, None)}, inputs.rounds)[""]
        title = f"The KITTI metric on {len(list(detections.glob('*.txt'))):,} frames, files read included"
        yield Figure(title, times.scaled(1e-3), "s", at_most=4)
        seconds = _seconds(max(1, inputs.rounds // 2), "evaluate", "--labels", labels, "--predictions", detections)
        yield Figure("The same as `pcdet evaluate`, which first imports torch and numba", seconds, "s")


def start_up(inputs: Inputs) -> Iterator[Figure]:
    yield Figure("`pcdet --help`", _seconds(inputs.rounds, "--help"), "s", at_most=0.3)
    seconds = Runs([_seconds_to_first_step(inputs) for _ in range(1 + max(1, inputs.rounds // 2))][1:])
    yield Figure("`pcdet train`, until its first step begins", seconds, "s", at_most=10)


def _seconds(rounds: int, *arguments: object) -> Runs:
    job = partial(subprocess.run, [*_PCDET, *map(str, arguments)], check=True, capture_output=True)
    return alternate({"": job}, rounds)[""].scaled(1e-3)


def _seconds_to_first_step(inputs: Inputs) -> float:
    """A step begins when the rank's note names its voxels."""
    with tempfile.TemporaryDirectory() as output:
        arguments = (
            "--cfg",
            SECOND,
            "--device",
            "cpu",
            "--output_dir",
            output,
            "--set",
            "DATA_CONFIG.DATA_PATH",
            inputs.kitti,
        )
        start, note = time.perf_counter(), state_folder(Path(output)) / "rank_0.json"
        with subprocess.Popen(
            [*_PCDET, "train", *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as run:
            while run.poll() is None:
                with contextlib.suppress(OSError, ValueError):
                    if json.JSONDecoder().raw_decode(note.read_text())[0]["voxels"]:
                        seconds = time.perf_counter() - start
                        run.kill()  # the child ends with its supervisor
                        return seconds
                time.sleep(0.05)
    raise SystemExit(f"pcdet train {' '.join(map(str, arguments))} ended with {run.returncode}")
