"""Trains a small BEVFusion and a small MSMDFusion on simulated cars that only their colour tells apart.

    python -m benchmarks.fusion_training OUTPUT_DIR [MODEL ...]

It exits with 1 unless each class has a BEV AP of 70, and the class is at chance once the images are grey. MSMDFusion
gets the simulator's true masks, all with one label, so its figures are an oracle's.
"""

import argparse
import json
import math
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.head_training import train
from pcdet.cli import main as pcdet
from pcdet.config.paths import SHIPPED_ROOT
from pcdet.datasets.simulated.camera_layout import CLASS_NAMES
from pcdet.inference import Predictor

_CONFIGS = {name: SHIPPED_ROOT / "cfgs" / "simulated" / f"{name}_small.yaml" for name in ("bevfusion", "msmdfusion")}
_LEAST_AP = 70
_MATCH_DISTANCE = 1.0  # metres
_DEVIATIONS = 3  # of a coin's share of heads, within which a share counts as chance


def greyed(scenes: Path, folder: Path) -> Path:
    """Copies the scenes, with every image a plain grey."""
    shutil.copytree(scenes, folder, dirs_exist_ok=True)
    for file in folder.glob("camera/*/*.png"):
        with Image.open(file) as image:
            size = image.size
        Image.new("RGB", size, (128, 128, 128)).save(file)
    return folder


def right_classes(checkpoint: Path, scenes: Path) -> list[bool]:
    """For each validation car that is found, whether the best detection near it has its class."""
    predictor = Predictor.from_checkpoint(checkpoint)
    source = predictor.experiment.source(training=False)
    verdicts = []
    for index, frame_id in enumerate(source.frame_ids):
        found = predictor(scenes / "lidar" / f"{frame_id}.bin")
        for box, name in zip(*source.labels(index), strict=True):
            is_near = np.linalg.norm(found.boxes[:, :2] - box[:2], axis=1) < _MATCH_DISTANCE
            if is_near.any():
                verdicts.append(bool(found.names[is_near][0] == name))
    return verdicts


def main() -> int:
    """Trains the chosen models, prints their scores, and returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("models", nargs="*", default=list(_CONFIGS), help=", ".join(_CONFIGS))
    args = parser.parse_args()

    scenes = args.output.absolute() / "scenes"
    pcdet(["simulate", str(scenes), "--layout", "cameras"])
    grey_scenes = greyed(scenes, scenes.with_name("grey_scenes"))

    status = 0
    for model in args.models:
        folder = args.output / model
        seconds = train(_CONFIGS[model], scenes, folder).seconds
        metrics = json.loads((folder / "metrics.json").read_text())
        aps = [metrics[f"{name}/AP_bev"] for name in CLASS_NAMES]
        in_colour = right_classes(folder / "ckpt" / "best.pth", scenes)
        in_grey = right_classes(folder / "ckpt" / "best.pth", grey_scenes)

        scores = ", ".join(f"{name} {ap:.1f}" for name, ap in zip(CLASS_NAMES, aps, strict=True))
        if "frames/with_oracle_masks" in metrics:
            scores += ", with an oracle's masks"
        print(f"{model}: BEV AP at IoU 0.5: {scores} ({seconds:.0f} s)")
        for images, verdicts in {"in colour": in_colour, "in grey": in_grey}.items():
            print(f"{model}: {images}, the class is right for {np.mean(verdicts):.1%} of {len(verdicts)} cars found")
        is_at_chance = bool(in_grey) and abs(np.mean(in_grey) - 0.5) <= _DEVIATIONS * 0.5 / math.sqrt(len(in_grey))
        if min(aps) < _LEAST_AP or not is_at_chance:
            status = 1
    return status


if __name__ == "__main__":
    raise SystemExit(main())
