"""Counts the parameters of shipped models, and times their detection of one real scan on the CPU.

    python -m benchmarks.model_zoo KITTI_SCAN NUSCENES_SCAN [CONFIG ...]

KITTI's models get the first scan, and all others the second, whose five columns are cut or padded to theirs. The
weights are random, so the number of boxes that reach the NMS or a second stage is not a trained model's.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.fusion_memory import six_cameras
from pcdet.config import load_config
from pcdet.config.paths import SHIPPED_ROOT
from pcdet.datasets import Scene, collate
from pcdet.experiment import Experiment
from pcdet.structures.geometry import Array

_ROUNDS = 3
_ROIS = 100
_SENSOR_HEIGHT = 1.84  # metres; Waymo and Argoverse 2 count z from the ground, and nuScenes from its sensor


def measure(path: Path, scan: Array) -> tuple[int, float]:
    """A model's parameters, and the median of its seconds from the scan's voxels or points to its boxes."""
    torch.manual_seed(0)
    config = load_config(path)
    if config.MODEL.get("ROI_HEAD") and "NMS_CONFIG" not in config.MODEL.ROI_HEAD:
        # Untrained, a centre head might propose nothing. This gives its second stage as many RoIs as the others have.
        config.MODEL.DENSE_HEAD.POST_PROCESSING.update(SCORE_THRESH=0, MAX_OBJ_PER_SAMPLE=_ROIS)
    experiment = Experiment(config, path)
    pipeline = experiment.pipelines[False]
    points = np.zeros((len(scan), pipeline.settings.columns), np.float32)
    points[:, :4] = scan[:, :4]
    if path.parent.name in ("waymo_models", "argo2_models"):
        points[:, 2] += _SENSOR_HEIGHT
    scene = Scene("scan", points, np.zeros((0, 7), np.float32), np.array([], str))
    rng = np.random.default_rng(0)
    if pipeline.layout.images:
        scene = scene.replace(cameras=six_cameras(rng))
    batch = collate([pipeline(scene, rng)], experiment.class_names)
    del batch["gt_boxes"]

    model = experiment.build_model().eval()
    times = []
    with torch.no_grad():
        for _ in range(1 + _ROUNDS):  # the first compiles
            started = time.perf_counter()
            model(batch)
            times.append(time.perf_counter() - started)
    return sum(parameter.numel() for parameter in model.parameters()), statistics.median(times[1:])


def main() -> None:
    """Prints a line for each config."""
    shipped = [path for path in sorted(SHIPPED_ROOT.glob("cfgs/*_models/*.yaml")) if "virconv" not in path.name]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kitti_scan", type=Path)
    parser.add_argument("nuscenes_scan", type=Path)
    parser.add_argument("configs", type=Path, nargs="*", default=shipped)
    args = parser.parse_args()

    kitti = np.fromfile(args.kitti_scan, np.float32).reshape(-1, 4)
    nuscenes = np.fromfile(args.nuscenes_scan, np.float32).reshape(-1, 5) / [1, 1, 1, 255, 1]
    print(f"{len(kitti):,} and {len(nuscenes):,} points, on {torch.get_num_threads()} threads")
    for path in args.configs:
        parameters, seconds = measure(path, kitti if path.parent.name == "kitti_models" else nuscenes)
        print(f"{path.parent.name}/{path.stem:40} {parameters / 1e6:5.1f} M {seconds:5.2f} s", flush=True)


if __name__ == "__main__":
    main()
