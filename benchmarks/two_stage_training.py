"""Trains small one- and two-stage models on KITTI frames, and scores each second stage against its own proposals.

    python -m benchmarks.two_stage_training KITTI_DIR OUTPUT_DIR [MODEL ...]

The proposals are the same checkpoint's first stage, through the same score threshold and an NMS. It exits with 1 if a
second stage does not raise their 3D AP.
"""

import argparse
import json
import time
from pathlib import Path
from typing import NamedTuple

from pcdet.cli import main as pcdet
from pcdet.io.checkpoints import read_checkpoint, write_checkpoint

_CONFIGS = {path.stem: path for path in sorted(Path(__file__).with_name("two_stage").glob("*.yaml"))}
_WITHOUT_SECOND_STAGE = ["MODEL.ROI_HEAD", "null", "MODEL.POST_PROCESSING.BOX_FUSION", "null"]


class CarAP(NamedTuple):
    """KITTI's AP for moderate cars at 40 recall points, in percent."""

    ap_3d: float
    ap_bev: float

    @classmethod
    def read(cls, folder: Path) -> "CarAP":
        """From the `metrics.json` that an evaluation has left in a folder."""
        metrics = json.loads((folder / "metrics.json").read_text())
        return cls(metrics["Car_3d/moderate_R40"], metrics["Car_bev/moderate_R40"])

    def __str__(self) -> str:
        return f"3D {self.ap_3d:.1f}, BEV {self.ap_bev:.1f}"


def train(config: Path, kitti: str, folder: Path) -> CarAP:
    """Trains and scores one config, with its files in `folder`. A failed training ends the benchmark."""
    status = pcdet(["train", "--val_interval", "0", *_common_flags(config, kitti, folder)])
    if status:
        raise SystemExit(status)
    return CarAP.read(folder)


def score_proposals(config: Path, kitti: str, folder: Path) -> CarAP | None:
    """Scores the first stage of what `train` has left in `folder`. A model with only one stage gives None."""
    weights = read_checkpoint(folder / "ckpt" / "best.pth")["model_state"]
    first_stage = {key: tensor for key, tensor in weights.items() if not key.startswith("roi_head")}
    if len(first_stage) == len(weights):
        return None
    checkpoint = folder / "proposals_0.pth"  # the number is its epoch, which names the folder of the results
    write_checkpoint(checkpoint, {"model_state": first_stage})
    pcdet(["test", "--ckpt", str(checkpoint), *_common_flags(config, kitti, folder), *_WITHOUT_SECOND_STAGE])
    return CarAP.read(folder / "eval" / "epoch_0" / "val" / "default")


def _common_flags(config: Path, kitti: str, folder: Path) -> list[str]:
    """`--set` comes last, so that more keys can follow."""
    return ["--cfg", str(config), "--output_dir", str(folder), "--set", "DATA_CONFIG.DATA_PATH", kitti]


def main() -> int:
    """Trains the chosen models, prints their scores, and returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kitti")
    parser.add_argument("output", type=Path)
    parser.add_argument("models", nargs="*", default=list(_CONFIGS), help=", ".join(_CONFIGS))
    args = parser.parse_args()

    lines = []
    status = 0
    for name in args.models:
        folder = args.output / name
        started = time.monotonic()
        final = train(_CONFIGS[name], args.kitti, folder)
        line = f"{name:12} moderate Car AP: {final} ({time.monotonic() - started:.0f} s)"

        proposals = score_proposals(_CONFIGS[name], args.kitti, folder)
        if proposals is not None:
            line += f"; its proposals: {proposals}"
            if final.ap_3d <= proposals.ap_3d:
                status = 1
        lines.append(line)
    print("\n".join(lines))  # at the end, below all that the trainings print
    return status


if __name__ == "__main__":
    raise SystemExit(main())
