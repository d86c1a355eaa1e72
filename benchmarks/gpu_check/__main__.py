"""Checks and times pcdet on a GPU, and writes one report. It needs no network, and pcdet need not be installed."""

import argparse
import math
import signal
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu_check.parts import PARTS
from benchmarks.gpu_check.report import run_parts
from benchmarks.gpu_check.workbench import Workbench

_MINUTES = 8.75
_REHEARSAL_PATIENCE = 10  # times a GPU's limits


def main() -> int:
    """Runs the check, and returns 1 unless every part has passed, or cannot run on this machine."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    names = [part.name for part in PARTS]
    parser.add_argument("--output", type=Path, default=Path("output/gpu_check"), help="the report's folder")
    parser.add_argument("--parts", nargs="+", choices=names, default=names, help="run only these")
    parser.add_argument("--kitti", type=Path, help="a KITTI folder, whose scans replace the simulated ones in timings")
    parser.add_argument("--patience", type=float, default=1, help="a factor on every time limit, for a slow machine")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU, under Triton's interpreter")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} sees no GPU\n  fix: install its CUDA build, or add ARGS=--rehearse")

    patience = args.patience
    seconds = 60 * _MINUTES * patience
    if args.rehearse:
        patience *= _REHEARSAL_PATIENCE
        seconds = math.inf
    parts = [part._replace(seconds=patience * part.seconds) for part in PARTS]

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the part at hand ends its processes
    args.output.mkdir(parents=True, exist_ok=True)
    report = args.output / "report.md"
    with tempfile.TemporaryDirectory() as folder:
        bench = Workbench(Path(folder), args.rehearse, args.kitti and args.kitti.resolve())
        has_passed = run_parts(parts, args.parts, bench, seconds, report)
    print(f"The report is {report}")
    return int(not has_passed)


if __name__ == "__main__":
    raise SystemExit(main())
