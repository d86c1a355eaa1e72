"""Loading at nuScenes' size: an info file of OpenPCDet with 28,000 samples of 10 sweeps, which share simulated scans.

    python -m benchmarks.nuscenes_scale OUTPUT_DIR

Each measurement is a new process, timed from its start. The first also converts the file. It reads /proc, as on Linux.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import pickle
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from pcdet.config import load_config
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.datasets.loading.workers import load_batches
from pcdet.datasets.simulated.lidar import scan
from pcdet.datasets.simulated.street import random_street
from pcdet.experiment import Experiment
from pcdet.io.nuscenes_boxes import CLASSES
from pcdet.training.guard.voxel_budget import VoxelBudget
from pcdet.training.guard.work import RankWork
from pcdet.training.settings import GuardSettings

SAMPLES = 28_000
SWEEPS = 10  # of a sample, its key frame included
BOXES = 35  # of a sample
POINTS = 34_700  # of a sweep
CONFIG = Path(__file__).parents[1] / "cfgs" / "nuscenes_models" / "cbgs_voxel01_res3d_centerpoint.yaml"
FINE_CONFIG = CONFIG.with_name("cbgs_voxel0075_res3d_centerpoint.yaml")
INFOS = "nuscenes_infos_10sweeps_train.pkl"

BATCHES = 40
BATCH_SIZE = 4
SECONDS_BAR = 15  # until the first batch
MEGABYTES_BAR = 300  # of a worker's private memory
BATCH_MEGABYTES_BAR = 25
BATCH_MILLISECONDS_BAR = 10  # of the training process
WARM_UP_BATCHES = 6

# A box is x, y, z, length, width, height, heading, and the velocity in x and y.
_LOWEST_BOX = [-50, -50, -2, 1, 1, 1, -3, 0, 0]
_HIGHEST_BOX = [50, 50, 0, 5, 2, 2, 3, 9, 9]


def write_set(root: Path) -> None:
    """Writes one scan for each sweep, and an info file whose samples all point to those."""
    rng = np.random.default_rng(0)
    (root / _scan_path(0)).parent.mkdir(parents=True)
    for sweep in range(SWEEPS):
        points = np.resize(scan(random_street(rng), rng).points, (POINTS, 4))
        with_ring = np.pad(points, ((0, 0), (0, 1)))
        with_ring.tofile(root / _scan_path(sweep))

    key_frame_path = _scan_path(0)
    infos = [_sample_info(number, key_frame_path, rng) for number in range(SAMPLES)]
    (root / INFOS).write_bytes(pickle.dumps(infos))


def _scan_path(sweep: int) -> str:
    """As long as the real ones. Each call makes a new string, which pickle stores anew, as in a real file."""
    return f"sweeps/LIDAR_TOP/{sweep:063}.pcd.bin"


def _sweep_info(sweep: int) -> dict[str, object]:
    return {
        "lidar_path": _scan_path(sweep),
        "time_lag": sweep / 20,
        "transform_matrix": np.eye(4),
        "global_from_car": np.eye(4),
        "car_from_current": np.eye(4),
    }


def _sample_info(number: int, key_frame_path: str, rng: np.random.Generator) -> dict[str, object]:
    return {
        "token": f"{number:032x}",
        "lidar_path": key_frame_path,
        "sweeps": [_sweep_info(sweep) for sweep in range(1, SWEEPS)],
        "ref_from_car": np.eye(4),
        "car_from_global": np.eye(4),
        "gt_boxes": rng.uniform(_LOWEST_BOX, _HIGHEST_BOX, (BOXES, 9)),
        "gt_boxes_velocity": np.zeros((BOXES, 3)),
        "gt_boxes_token": np.array([f"{box:032x}" for box in range(BOXES)]),
        "gt_names": rng.choice(CLASSES, BOXES),
        "num_lidar_pts": rng.integers(0, 99, BOXES),
        "num_radar_pts": np.zeros(BOXES, int),
    }


def private_megabytes(process: int | None) -> float:
    """The resident memory that the process of this id shares with no other."""
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    kilobytes = sum(int(line.split()[1]) for line in lines if line.startswith("Private_"))
    return kilobytes / 1024


def measure(root: Path, started: float) -> bool:
    """Loads batches with two workers, and prints the time to the first batch and the workers' memory.

    Args:
        root: What `write_set` has filled.
        started: The `time.time()` at which this process was started.

    Returns:
        Whether both bars are met.
    """
    samples = _experiment(root, CONFIG).samples(training=True)
    with contextlib.closing(load_batches(samples, _requests(), workers=2)) as batches:
        next(batches)
        seconds = time.time() - started
        memory = _follow_workers_memory(batches)
    print(f"first batch: {seconds:.1f} s; a worker's own MB: median {np.median(memory):.0f}, most {max(memory):.0f}")
    return seconds < SECONDS_BAR and max(memory) < MEGABYTES_BAR


def measure_feed(root: Path, config: Path) -> bool:
    """Prints a batch's size, and the processor time that it costs the training process until its step is planned.

    Returns:
        Whether both bars are met.
    """
    experiment = _experiment(root, config)
    samples = experiment.samples(training=True).for_model(experiment.build_model())
    with contextlib.closing(load_batches(samples, _requests(), workers=2)) as batches:
        list(itertools.islice(batches, WARM_UP_BATCHES))
        sizes = []
        started = time.process_time()  # of all its threads
        for loaded in batches:
            work = RankWork(loaded.batch, GuardSettings(), VoxelBudget(), print)
            sizes.append(sum(value.nbytes for value in work.batch.values() if isinstance(value, torch.Tensor)))
            if len(sizes) == BATCHES - WARM_UP_BATCHES:  # before the workers are ended
                break
        milliseconds = 1000 * (time.process_time() - started) / len(sizes)
    megabytes = max(sizes) / 1e6
    print(f"{config.stem}: at most {megabytes:.1f} MB a batch, and {milliseconds:.1f} ms of this process in the mean")
    return megabytes < BATCH_MEGABYTES_BAR and milliseconds < BATCH_MILLISECONDS_BAR


def _experiment(root: Path, config: Path) -> Experiment:
    overrides = [
        ("DATA_CONFIG.DATA_PATH", str(root)),
        ("DATA_CONFIG.INFO_PATH", f"{{train: [{INFOS}]}}"),
        # The database for ground-truth sampling would take a pass over every sample.
        ("DATA_CONFIG.DATA_AUGMENTOR.DISABLE_AUG_LIST", "[gt_sampling]"),
    ]
    return Experiment(load_config(config, overrides), config)


def _requests() -> Iterator[Request]:
    return (Request(0, range(first, first + BATCH_SIZE)) for first in range(0, BATCHES * BATCH_SIZE, BATCH_SIZE))


def _follow_workers_memory(batches: Iterator[object]) -> list[float]:
    """Each worker's `private_megabytes`, every 20 ms, while a thread takes the remaining batches."""

    def take_batches() -> None:
        for batch in batches:
            del batch  # before the next one is waited for

    workers = multiprocessing.active_children()
    consumer = threading.Thread(target=take_batches)
    consumer.start()
    memory = []
    while consumer.is_alive():
        with contextlib.suppress(OSError):  # the workers end with the last batch
            memory += [private_megabytes(worker.pid) for worker in workers]
        consumer.join(0.02)
    return memory


def _measure_in_new_process(root: Path) -> int:
    command = [sys.executable, "-m", "benchmarks.nuscenes_scale", str(root), str(time.time())]
    return subprocess.run(command).returncode


def main() -> int:
    """Measures before and after the info file is converted, and returns 1 if a bar is missed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("started", type=float, nargs="?", help=argparse.SUPPRESS)  # given to a measuring process
    args = parser.parse_args()
    if args.started is not None:
        if measure(args.output, args.started):
            return 0
        return 1

    if not (args.output / INFOS).exists():
        write_set(args.output)
    shutil.rmtree(args.output / "pcdet_prepared", ignore_errors=True)
    converting_status = _measure_in_new_process(args.output)
    converted_status = _measure_in_new_process(args.output)
    feeds_in_time = [measure_feed(args.output, config) for config in (CONFIG, FINE_CONFIG)]
    return max(converting_status, converted_status, int(not all(feeds_in_time)))


if __name__ == "__main__":
    raise SystemExit(main())
