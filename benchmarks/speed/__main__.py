"""Measures speed and memory on the CPU, and exits with 1 if a bar is missed. Keep the machine otherwise idle.

Peers take turns in one run, after their outputs are compared. A figure is the median of its rounds, then their range.
It is for one thread unless it says otherwise.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.speed import backbones, commands, inference, memory, operators, profile, training
from benchmarks.speed.inputs import Inputs
from benchmarks.speed.measure import TABLE_HEADER
from pcdet.cli.arguments import at_least
from pcdet.errors import PcdetError
from pcdet.ops.cpu.convolution import VECTOR_BYTES

SECTIONS = {
    "backbones": backbones.against_spconv,
    "profile": profile.backbone,
    "threads": backbones.on_two_threads,
    "products": operators.products,
    "tables": operators.tables,
    "voxeliser": operators.voxeliser,
    "sample": training.sample,
    "step": training.step,
    "inference": inference.scan_to_boxes,
    "memory": memory.against_spconv,
    "scaling": memory.scaling,
    "metric": commands.metric,
    "start": commands.start_up,
}
# Each library reads its switch when it is loaded.
_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--kitti", type=Path, default=Path("data/kitti"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("--nuscenes_scan", type=Path, metavar="FILE", help="for CenterPoint's backbone")
    parser.add_argument(
        "--kitti_results", type=Path, nargs=2, metavar=("LABELS", "DETECTIONS"), help="folders, for the metric"
    )
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="DIR",
        help="another checkout, whose inference is compared; the bar is for one whose 2D backbone is dense",
    )
    parser.add_argument("--rounds", type=at_least(1), default=7)
    parser.add_argument("--avx2", action="store_true", help="keep every library from using AVX-512")
    return parser.parse_args()


def main() -> int:
    """Prints the chosen sections' figures as a Markdown table, and returns the exit status."""
    args = _parse_arguments()
    is_limited_to_avx2 = all(os.environ.get(name) == value for name, value in _AVX2.items())
    if args.avx2 and not is_limited_to_avx2:
        command = [sys.executable, "-m", "benchmarks.speed", *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | _AVX2).returncode

    torch.set_num_threads(1)
    inputs = Inputs(args.kitti.resolve(), args.nuscenes_scan, args.kitti_results, args.baseline, args.rounds)
    frames = len(inputs.samples)
    print(f"torch {torch.__version__}, {8 * VECTOR_BYTES}-bit vectors, {frames} frames in {inputs.kitti}\n")
    print(TABLE_HEADER)
    status = 0
    for section in args.only:
        for figure in SECTIONS[section](inputs):
            print(figure, flush=True)
            if not figure.met:
                status = 1
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except PcdetError as error:
        sys.exit(f"error: {error}")
