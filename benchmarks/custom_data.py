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

import numpy as np

from harness.mistakes import MISTAKES, plant
from pcdet.datasets.custom.project import read_project
from pcdet.io.labels.boxes import Labels
from pcdet.io.labels.text import format_text_labels
from pcdet.io.scans import read_cloud

_NAMES = {"Car": "auto", "Van": "minibus", "Truck": "lorry", "Pedestrian": "walker", "Cyclist": "bike rider"}
_SENSOR_HEIGHT = 1.73  # metres


def rewrite(kitti: Path, root: Path) -> None:
    for folder in ("points", "labels"):
        (root / folder).mkdir(parents=True)
    for frame in read_project(kitti).labelled:
        assert frame.labels is not None
        cloud, (boxes, names) = read_cloud(frame.scan, 4), frame.labels
        points = np.column_stack([_turned(cloud.xyz), 255 * cloud.fields["intensity"].astype(float)])
        boxes = np.column_stack([_turned(boxes[:, :3]), boxes[:, 3:6], boxes[:, 6] + math.pi / 2])
        renamed = np.array([_NAMES.get(name, "other") for name in names], str)
        np.save(root / "points" / f"{frame.frame_id}.npy", points)
        (root / "labels" / f"{frame.frame_id}.txt").write_text(format_text_labels(Labels(boxes, renamed)))


def _turned(xyz: np.ndarray) -> np.ndarray:
    return np.column_stack([-xyz[:, 1], xyz[:, 0], xyz[:, 2].astype(float) + _SENSOR_HEIGHT])


def pcdet(*arguments: object, quiet: bool = False) -> tuple[float, float]:
    """Seconds, and the peak memory in MB."""
    command, started = [sys.executable, "-m", "pcdet", *map(str, arguments)], time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL if quiet else None) as process:
        usage = os.wait4(process.pid, 0)[2]
    return time.monotonic() - started, usage.ru_maxrss / 1024


def problems(output: Path, *arguments: object) -> list[str]:
    (report := output / "findings.json").unlink(missing_ok=True)
    pcdet("check", "--output_dir", output, "--json", report, *arguments, quiet=True)
    return [own["kind"] for own in json.loads(report.read_text())["findings"] if own["serious"]]


def train(data: Path, output: Path) -> bool:
    seconds, _ = pcdet("init", data, "--out", output / "my.yaml", "--size", "small", "--overwrite")
    seconds += pcdet("train", "--cfg", output / "my.yaml", "--output_dir", output / "run")[0]
    score = json.loads((output / "run" / "metrics.json").read_text())["auto/AP_bev"]
    print(f"car BEV AP at IoU 0.5 after the last epoch: {score:.1f}, in {seconds / 60:.1f} minutes")
    return score >= 60 and seconds <= 1800


def mistakes(data: Path, output: Path) -> bool:
    config, passed = output / "anchors.yaml", True
    pcdet("init", data, "--out", config, "--size", "small", "--head", "anchor", "--overwrite", quiet=True)
    for kind in (None, *MISTAKES):
        shutil.rmtree(output / "planted", ignore_errors=True)
        found = problems(output, *(plant(kind, data, config, output / "planted") if kind else ["--cfg", config]))
        print(f"{kind or 'the clean set':22} {', '.join(found) or 'no problem'}")
        passed &= kind in found if kind else not found
    return passed


def scale(data: Path, output: Path) -> bool:
    scans, seconds = sorted(data.glob("points/*.npy")), 0.0
    for count in (375, 750, 1500):
        shutil.rmtree(root := output / "many", ignore_errors=True)
        for folder, suffix in (("points", ".npy"), ("labels", ".txt")):
            (root / folder).mkdir(parents=True)
            for number in range(count):
                os.link(data / folder / (scans[number % len(scans)].stem + suffix), root / folder / f"{number}{suffix}")
        pcdet("init", root, "--out", output / "many.yaml", "--size", "small", "--overwrite", quiet=True)
        seconds, memory = pcdet("check", "--cfg", output / "many.yaml", "--output_dir", output, quiet=True)
        print(f"check on {count} frames: {seconds:.1f} s, {memory:.0f} MB")
    return seconds < 60


def main() -> None:
    parts = {"train": train, "mistakes": mistakes, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kitti", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", choices=list(parts))
    args = parser.parse_args()
    if not (data := args.output / "data").exists():
        rewrite(args.kitti, data)
    passed = [part(data, args.output) for name, part in parts.items() if args.only in (None, name)]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
