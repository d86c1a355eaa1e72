"""KITTI frames, rewritten as someone's own data, through `pcdet init`, `check` and `train` with no edit.

    python -m benchmarks.custom_data KITTI_DIR OUTPUT_DIR [--only train|mistakes|scale]

The copy is turned by 90 degrees, has its ground at z = 0, intensities to 255, float64 and other class names. Its
scans are not cut to the camera's view, so objects beside that count as false detections.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.mistakes import MISTAKES, plant
from pcdet.datasets.custom.project import read_project
from pcdet.io.labels.boxes import Labels
from pcdet.io.labels.text import format_text_labels
from pcdet.io.scans import read_cloud

_NAMES = {"Car": "auto", "Van": "minibus", "Truck": "lorry", "Pedestrian": "walker", "Cyclist": "bike rider"}
_SENSOR_HEIGHT = 1.73  # metres


class Cost(NamedTuple):
    """What a command took."""

    seconds: float
    peak_megabytes: float


def rewrite(kitti: Path, root: Path) -> None:
    """Copy KITTI's labelled frames to `points/*.npy` and `labels/*.txt`, in other conventions."""
    (root / "points").mkdir(parents=True)
    (root / "labels").mkdir()
    for frame in read_project(kitti).labelled:
        assert frame.labels is not None
        cloud = read_cloud(frame.scan, 4)
        points = np.column_stack([_turn_and_lift(cloud.xyz), 255 * cloud.fields["intensity"].astype(float)])
        np.save(root / "points" / f"{frame.frame_id}.npy", points)

        boxes = frame.labels.boxes
        boxes = np.column_stack([_turn_and_lift(boxes[:, :3]), boxes[:, 3:6], boxes[:, 6] + math.pi / 2])
        names = np.array([_NAMES.get(name, "other") for name in frame.labels.names], str)
        (root / "labels" / f"{frame.frame_id}.txt").write_text(format_text_labels(Labels(boxes, names)))


def _turn_and_lift(xyz: np.ndarray) -> np.ndarray:
    """By 90 degrees about z, and by the sensor's height."""
    return np.column_stack([-xyz[:, 1], xyz[:, 0], xyz[:, 2].astype(float) + _SENSOR_HEIGHT])


def pcdet(*arguments: object, quiet: bool = False) -> Cost:
    """Run a command in a new process."""
    command = [sys.executable, "-m", "pcdet", *map(str, arguments)]
    stdout = None
    if quiet:
        stdout = subprocess.DEVNULL
    started = time.monotonic()
    with subprocess.Popen(command, stdout=stdout) as process:
        _, _, usage = os.wait4(process.pid, 0)
    return Cost(time.monotonic() - started, usage.ru_maxrss / 1024)


def problems(output: Path, *arguments: object) -> list[str]:
    """The kinds of the serious findings of `pcdet check`."""
    report = output / "findings.json"
    report.unlink(missing_ok=True)
    pcdet("check", "--output_dir", output, "--json", report, *arguments, quiet=True)
    return [finding["kind"] for finding in json.loads(report.read_text())["findings"] if finding["serious"]]


def train(data: Path, output: Path) -> bool:
    """Whether the config that `init` writes reaches a car AP of 88.8 within seven minutes."""
    config = output / "my.yaml"
    seconds = pcdet("init", data, "--out", config, "--size", "small", "--overwrite").seconds
    seconds += pcdet("train", "--cfg", config, "--output_dir", output / "run").seconds
    score = json.loads((output / "run" / "metrics.json").read_text())["auto/AP_bev"]
    print(f"car BEV AP at IoU 0.5 after the last epoch: {score:.1f}, in {seconds / 60:.1f} minutes")
    return score >= 88.8 and seconds <= 7 * 60


def mistakes(data: Path, output: Path) -> bool:
    """Whether `check` names each planted mistake, and none in the clean set."""
    config = output / "anchors.yaml"
    pcdet("init", data, "--out", config, "--size", "small", "--head", "anchor", "--overwrite", quiet=True)
    found = problems(output, "--cfg", config)
    _print_problems("the clean set", found)
    passed = not found

    planted = output / "planted"
    for kind in MISTAKES:
        shutil.rmtree(planted, ignore_errors=True)
        found = problems(output, *plant(kind, data, config, planted))
        _print_problems(kind, found)
        passed &= kind in found
    return passed


def _print_problems(title: str, kinds: list[str]) -> None:
    print(f"{title:22} {', '.join(kinds) or 'no problem'}")


def scale(data: Path, output: Path) -> bool:
    """Whether `check` gets through 1,500 frames in a minute. Smaller sets show how its time and memory grow."""
    root = output / "many"
    config = output / "many.yaml"
    for count in (375, 750, 1500):
        _repeat_frames(data, root, count)
        pcdet("init", root, "--out", config, "--size", "small", "--overwrite", quiet=True)
        cost = pcdet("check", "--cfg", config, "--output_dir", output, quiet=True)
        print(f"check on {count} frames: {cost.seconds:.1f} s, {cost.peak_megabytes:.0f} MB")
    return cost.seconds < 60


def _repeat_frames(data: Path, root: Path, count: int) -> None:
    """Fill `root` with `count` frames, which are hard links to those of `data`."""
    frame_ids = [scan.stem for scan in sorted(data.glob("points/*.npy"))]
    shutil.rmtree(root, ignore_errors=True)
    for folder, suffix in (("points", ".npy"), ("labels", ".txt")):
        (root / folder).mkdir(parents=True)
        for number in range(count):
            frame_id = frame_ids[number % len(frame_ids)]
            os.link(data / folder / f"{frame_id}{suffix}", root / folder / f"{number}{suffix}")


def main() -> None:
    """Run the chosen parts, and exit with 1 if one misses its bar."""
    parts = {"train": train, "mistakes": mistakes, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kitti", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", choices=list(parts))
    args = parser.parse_args()

    data = args.output / "data"
    if not data.exists():
        rewrite(args.kitti, data)
    passed = [part(data, args.output) for name, part in parts.items() if args.only in (None, name)]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
