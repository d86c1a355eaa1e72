"""Trains small one- and two-stage models on KITTI frames, and scores each second stage against its own proposals.

    python -m benchmarks.two_stage_training KITTI_DIR OUTPUT_DIR [MODEL ...]

The proposals are the same checkpoint's first stage, through the same score threshold and an NMS.
"""

import argparse
import json
import time
from pathlib import Path

from pcdet.cli import main as pcdet
from pcdet.io.checkpoints import read_checkpoint, write_checkpoint

_CONFIGS = {path.stem: path for path in sorted(Path(__file__).with_name("two_stage").glob("*.yaml"))}
_KEYS = "Car_3d/moderate_R40", "Car_bev/moderate_R40"


def _figures(path: Path) -> list[float]:
    return [json.loads(path.read_text())[key] for key in _KEYS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kitti")
    parser.add_argument("output", type=Path)
    parser.add_argument("models", nargs="*", default=list(_CONFIGS), help=", ".join(_CONFIGS))
    args, lines, failed = parser.parse_args(), [], False
    for name in args.models:
        started, folder = time.monotonic(), args.output / name
        flags = "--cfg", str(_CONFIGS[name]), "--output_dir", str(folder), "--set", "DATA_CONFIG.DATA_PATH", args.kitti
        if status := pcdet(["train", "--val_interval", "0", *flags]):
            raise SystemExit(status)
        final, seconds = _figures(folder / "metrics.json"), time.monotonic() - started
        lines.append(f"{name:12} moderate Car AP: 3D {final[0]:.1f}, BEV {final[1]:.1f} ({seconds:.0f} s)")
        weights = read_checkpoint(folder / "ckpt" / "best.pth")["model_state"]
        if len(first := {key: own for key, own in weights.items() if not key.startswith("roi_head")}) < len(weights):
            write_checkpoint(folder / "proposals_0.pth", {"model_state": first})
            changes = "MODEL.ROI_HEAD", "null", "MODEL.POST_PROCESSING.BOX_FUSION", "null"
            pcdet(["test", "--ckpt", str(folder / "proposals_0.pth"), *flags, *changes])
            proposals = _figures(folder / "eval" / "epoch_0" / "val" / "default" / "metrics.json")
            lines[-1] += f"; its proposals: 3D {proposals[0]:.1f}, BEV {proposals[1]:.1f}"
            failed |= final[0] <= proposals[0]
    print(*lines, sep="\n")
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
