"""Trains a small model with each kind of head on simulated scenes, and scores it on scenes that it has not seen.

python -m benchmarks.head_training OUTPUT_DIR [HEAD ...]
"""

import argparse
import json
import time
from pathlib import Path

from pcdet.cli import main as pcdet

_CONFIGS = {path.stem: path for path in sorted(Path(__file__).with_name("heads").glob("*.yaml"))}
_LEAST_AP = 70


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("heads", nargs="*", default=list(_CONFIGS), help=", ".join(_CONFIGS))
    args = parser.parse_args()
    data, scores = str(args.output.absolute() / "scenes"), {}
    pcdet(["simulate", data])
    for head in args.heads:
        started, folder = time.monotonic(), args.output / head
        flags = "--val_interval", "0", "--output_dir", str(folder), "--set", "DATA_CONFIG.DATA_PATH", data
        if status := pcdet(["train", "--cfg", str(_CONFIGS[head]), *flags]):
            raise SystemExit(status)
        scores[head] = json.loads((folder / "metrics.json").read_text()), time.monotonic() - started
    for head, (metrics, seconds) in scores.items():
        print(f"{head:14} AP at IoU 0.5: BEV {metrics['mAP_bev']:.1f}, 3D {metrics['mAP_3d']:.1f} ({seconds:.0f} s)")
    raise SystemExit(any(metrics["mAP_bev"] < _LEAST_AP for metrics, _ in scores.values()))


if __name__ == "__main__":
    main()
