"""Trains a small model with each kind of head on simulated scenes, and scores it on scenes that it has not seen.

    python -m benchmarks.head_training OUTPUT_DIR [HEAD ...]

It exits with 1 if a head's BEV AP is under 70.
"""

import argparse
import json
import time
from pathlib import Path
from typing import NamedTuple

from pcdet.cli import main as pcdet

_CONFIGS = {path.stem: path for path in sorted(Path(__file__).with_name("heads").glob("*.yaml"))}
_LEAST_AP = 70


class Result(NamedTuple):
    """A head's AP at IoU 0.5 in percent, and how long its training and scoring took."""

    ap_bev: float
    ap_3d: float
    seconds: float


def train(config: Path, scenes: Path, folder: Path) -> Result:
    """Trains one config on the scenes, with its files in `folder`. A failed training ends the benchmark."""
    arguments = ["train", "--cfg", str(config), "--val_interval", "0", "--output_dir", str(folder)]
    arguments += ["--set", "DATA_CONFIG.DATA_PATH", str(scenes)]
    started = time.monotonic()
    status = pcdet(arguments)
    if status:
        raise SystemExit(status)
    metrics = json.loads((folder / "metrics.json").read_text())
    return Result(metrics["mAP_bev"], metrics["mAP_3d"], time.monotonic() - started)


def main() -> int:
    """Trains the chosen heads, prints their scores, and returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("heads", nargs="*", default=list(_CONFIGS), help=", ".join(_CONFIGS))
    args = parser.parse_args()

    scenes = args.output.absolute() / "scenes"
    pcdet(["simulate", str(scenes)])
    results = {head: train(_CONFIGS[head], scenes, args.output / head) for head in args.heads}

    status = 0
    for head, result in results.items():
        print(f"{head:14} AP at IoU 0.5: BEV {result.ap_bev:.1f}, 3D {result.ap_3d:.1f} ({result.seconds:.0f} s)")
        if result.ap_bev < _LEAST_AP:
            status = 1
    return status


if __name__ == "__main__":
    raise SystemExit(main())
