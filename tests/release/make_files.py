"""Writes the sample files of a release: `python make_files.py FOLDER`, with that release's pcdet on the path.

Make them once for each release, in a folder whose path may be published: the checkpoints name it.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import torch

from pcdet.cli import main

HERE = Path(__file__).parent
CONFIGS = ("kitti.yaml", "nuscenes.yaml")
FILE_TIME = 1_700_000_000  # seconds


def set_file_times(folder):
    """Prepared data is found by the sizes and times of its inputs, and git keeps no times."""
    for path in folder.rglob("*"):
        os.utime(path, (FILE_TIME, FILE_TIME))


def run(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def thin_scans(folder, columns, kept):
    for path in folder.rglob("*.bin"):
        points = np.fromfile(path, np.float32).reshape(-1, columns)
        above_the_road = points[points[:, 2] > -1.55]
        above_the_road[:: max(1, len(above_the_road) // kept)].tofile(path)


def write_data():
    run("simulate", "kitti", "--train", 4, "--val", 1)
    thin_scans(Path("kitti"), columns=4, kept=500)
    with Path("kitti/training/velodyne/000001.bin").open("ab") as scan:
        np.full(4, np.nan, np.float32).tofile(scan)  # for an incident
    run("simulate", "nuscenes", "--layout", "nuscenes", "--train", 2, "--val", 1)
    thin_scans(Path("nuscenes"), columns=5, kept=100)
    set_file_times(Path())


def write_files():
    for name in CONFIGS:
        shutil.copy(HERE / name, name)
    write_data()
    run("prepare", "--cfg", "nuscenes.yaml")
    run("train", "--cfg", "kitti.yaml", "--output_dir", "run", "--no_supervisor", "--val_interval", 0)
    run("predict", "--ckpt", "run/ckpt/best.pth", "kitti/training/velodyne/000004.bin", "--score_threshold", 0)

    # The last epoch is left for a later release to train, and to compare with this one's.
    last = Path("run/ckpt/checkpoint_epoch_20.pth")
    weights = torch.load(last, weights_only=True)["model_state"]
    head = {name: value.flatten().tolist() for name, value in weights.items() if name.startswith("dense_head.conv_cls")}
    Path("last_weights.json").write_text(json.dumps(head) + "\n")
    for path in Path("run/ckpt").glob("checkpoint_epoch_*.pth"):
        if path.name != "checkpoint_epoch_19.pth":
            path.unlink()
    for name in ("tensorboard", "eval"):
        shutil.rmtree(Path("run") / name)
    for path in (*Path("run").glob("*.log"), *Path("run").glob("*.png"), *Path().rglob("*.lock")):
        path.unlink()


if __name__ == "__main__":
    torch.set_num_threads(1)
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    write_files()
