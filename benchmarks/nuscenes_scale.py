"""Loading at nuScenes' size: an info file of OpenPCDet with 28,000 samples of 10 sweeps, which share simulated scans.

    python -m benchmarks.nuscenes_scale OUTPUT_DIR

Each measurement is a new process, timed from its start. The first also converts the file. It reads /proc, as on Linux.
"""

import contextlib
import multiprocessing
import pickle
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

import numpy as np

from pcdet.config import load_config
from pcdet.datasets.loading.frame_dataset import Request
from pcdet.datasets.loading.workers import load_batches
from pcdet.datasets.simulated.lidar import scan
from pcdet.datasets.simulated.street import random_street
from pcdet.experiment import Experiment
from pcdet.io.nuscenes_boxes import CLASSES

SAMPLES, SWEEPS, BOXES, POINTS = 28_000, 10, 35, 34_700
CONFIG = Path(__file__).parents[1] / "cfgs" / "nuscenes_models" / "cbgs_voxel01_res3d_centerpoint.yaml"
INFOS = "nuscenes_infos_10sweeps_train.pkl"


def write_set(root: Path) -> None:
    rng = np.random.default_rng(0)
    paths = [f"sweeps/LIDAR_TOP/{number:063}.pcd.bin" for number in range(SWEEPS)]  # as long as the real ones
    (root / paths[0]).parent.mkdir(parents=True)
    for path in paths:
        points = np.resize(scan(random_street(rng), rng).points, (POINTS, 4))
        np.pad(points, ((0, 0), (0, 1))).tofile(root / path)

    def sweep(number: int) -> dict[str, object]:
        poses = {key: np.eye(4) for key in ("transform_matrix", "global_from_car", "car_from_current")}
        return {"lidar_path": paths[number].encode().decode(), "time_lag": number / 20, **poses}  # a text of its own

    def sample(number: int) -> dict[str, object]:
        return {
            "token": f"{number:032x}",
            "lidar_path": paths[0],
            "sweeps": [sweep(own) for own in range(1, SWEEPS)],
            "ref_from_car": np.eye(4),
            "car_from_global": np.eye(4),
            "gt_boxes": rng.uniform([-50, -50, -2, 1, 1, 1, -3, 0, 0], [50, 50, 0, 5, 2, 2, 3, 9, 9], (BOXES, 9)),
            "gt_boxes_velocity": np.zeros((BOXES, 3)),
            "gt_boxes_token": np.array([f"{own:032x}" for own in range(BOXES)]),
            "gt_names": rng.choice(CLASSES, BOXES),
            "num_lidar_pts": rng.integers(0, 99, BOXES),
            "num_radar_pts": np.zeros(BOXES, int),
        }

    (root / INFOS).write_bytes(pickle.dumps([sample(number) for number in range(SAMPLES)]))


def own_megabytes(process: int | None) -> float:
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_")) / 1024


def measure(root: Path, started: float) -> bool:
    keys = {"DATA_PATH": str(root), "INFO_PATH": f"{{train: [{INFOS}]}}"}
    keys["DATA_AUGMENTOR.DISABLE_AUG_LIST"] = "[gt_sampling]"  # its database would take a pass over every sample
    config = load_config(CONFIG, [(f"DATA_CONFIG.{key}", value) for key, value in keys.items()])
    requests = (Request(0, range(first, first + 4)) for first in range(0, 160, 4))
    with contextlib.closing(load_batches(Experiment(config, CONFIG).samples(True), requests, workers=2)) as batches:
        next(batches)
        seconds, workers = time.time() - started, multiprocessing.active_children()
        rest, memory = threading.Thread(target=deque, args=(batches, 0)), []
        rest.start()
        while rest.is_alive():
            with contextlib.suppress(OSError):  # the workers end with the last batch
                memory += [own_megabytes(worker.pid) for worker in workers]
            rest.join(0.02)
    print(f"first batch: {seconds:.1f} s; a worker's own MB: median {np.median(memory):.0f}, most {max(memory):.0f}")
    return seconds < 15 and max(memory) < 300


def main() -> None:
    root, *started = sys.argv[1:]
    if started:
        raise SystemExit(not measure(Path(root), float(started[0])))
    if not (Path(root) / INFOS).exists():
        write_set(Path(root))
    shutil.rmtree(Path(root) / "pcdet_prepared", ignore_errors=True)
    command = sys.executable, "-m", "benchmarks.nuscenes_scale", root
    raise SystemExit(max(subprocess.run([*command, str(time.time())]).returncode for _ in range(2)))


if __name__ == "__main__":
    main()
