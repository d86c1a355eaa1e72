"""Trains `quick_car.yaml` on one thread with three seeds, and prints Car 3D AP (moderate, R40) and the time.

    python -m benchmarks.quick_car KITTI_DIR OUTPUT_DIR [--variants NAME ...] [--against CONFIG] [--set KEY VALUE ...]

A time is the whole command's, with its one validation at the end.
"""

import argparse
import json
import os
import shutil
import statistics
from pathlib import Path

from benchmarks.custom_data import pcdet
from pcdet.config import load_config
from pcdet.config.yaml_format import format_value, plain

_CONFIG = Path(__file__).parents[1] / "cfgs/kitti_models/quick_car.yaml"
_SEEDS = (1, 2, 3)
_AUGMENTATIONS = "DATA_CONFIG.DATA_AUGMENTOR.AUG_CONFIG_LIST"


def variants() -> dict[str, list[str]]:
    """The words for `--set` of each change to the recipe."""
    sampling, *of_the_scene = plain(load_config(_CONFIG))["DATA_CONFIG"]["DATA_AUGMENTOR"]["AUG_CONFIG_LIST"]
    of_each_object = [
        {"NAME": "random_local_rotation", "LOCAL_ROT_ANGLE": 0.15},
        {"NAME": "random_local_scaling", "LOCAL_SCALE_RANGE": [0.95, 1.05]},
    ]
    return {
        "recipe": [],
        "tenth": [],
        "tenth_longer": ["OPTIMIZATION.NUM_EPOCHS", "30"],
        "scratch": ["MODEL.PRETRAINED", "null", "OPTIMIZATION.LR", "0.008"],
        "adam": ["OPTIMIZATION.OPTIMIZER", "adam_onecycle", "OPTIMIZATION.LR", "0.002"],
        "fade": ["HOOK", "{DisableAugmentationHook: {DISABLE_AUG_LIST: [gt_sampling], NUM_LAST_EPOCHS: 2}}"],
        "per_object": [_AUGMENTATIONS, format_value([sampling, *of_each_object, *of_the_scene])],
    }


def every_tenth_frame(kitti: Path, root: Path) -> Path:
    """A KITTI folder that trains on every tenth frame of `train.txt`, and samples objects from those alone."""
    shutil.rmtree(root, ignore_errors=True)
    (root / "ImageSets").mkdir(parents=True)
    (root / "training").symlink_to((kitti / "training").resolve())
    shutil.copyfile(kitti / "ImageSets/val.txt", root / "ImageSets/val.txt")
    frame_ids = (kitti / "ImageSets/train.txt").read_text().split()[::10]
    (root / "ImageSets/train.txt").write_text("\n".join(frame_ids) + "\n")
    return root


def train(config: Path, kitti: Path, folder: Path, seed: int, words: list[str]) -> tuple[float, float]:
    """The last epoch's AP, and the seconds."""
    shutil.rmtree(folder, ignore_errors=True)
    flags = ["--cfg", config, "--output_dir", folder, "--seed", seed, "--val_interval", 0]
    cost = pcdet("train", *flags, "--set", "DATA_CONFIG.DATA_PATH", kitti.absolute(), *words, quiet=True)
    return json.loads((folder / "metrics.json").read_text())["Car_3d/moderate_R40"], cost.seconds


def main() -> None:
    """Run the chosen variants."""
    changes = variants()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kitti", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--variants", nargs="*", choices=list(changes), default=["recipe", "tenth"])
    parser.add_argument("--against", type=Path, help="another config, to train once")
    parser.add_argument("--set", nargs="+", default=[], help="changes to every variant")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"

    for name in args.variants:
        data = every_tenth_frame(args.kitti, args.output / "data") if name.startswith("tenth") else args.kitti
        words = [*args.set, *changes[name]]
        runs = [train(_CONFIG, data, args.output / f"{name}_{seed}", seed, words) for seed in _SEEDS]
        scores, seconds = zip(*runs, strict=True)
        each = ", ".join(f"{score:.1f}" for score in scores)
        print(f"{name}: {statistics.fmean(scores):.1f} ({each}) in {statistics.fmean(seconds):.0f} s", flush=True)
    if args.against:
        score, duration = train(args.against, args.kitti, args.output / "against", _SEEDS[0], [])
        print(f"{args.against.name}: {score:.1f} in {duration:.0f} s")


if __name__ == "__main__":
    main()
