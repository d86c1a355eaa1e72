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

from benchmarks.speed import backbones, commands, inference, memory, operators, training
from benchmarks.speed.inputs import Inputs
from pcdet.cli.arguments import at_least
from pcdet.errors import PcdetError
from pcdet.ops.cpu.convolution import VECTOR_BYTES

SECTIONS = {
    "backbones": backbones.against_spconv,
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--kitti", type=Path, default=Path("data/kitti"), metavar="DIR", help="default: %(default)s")
    add("--nuscenes_scan", type=Path, metavar="FILE", help="for CenterPoint's backbone")
    add("--kitti_results", type=Path, nargs=2, metavar=("LABELS", "DETECTIONS"), help="folders, for the metric")
    add("--baseline", type=Path, metavar="DIR", help="another checkout, whose inference is compared")
    add("--rounds", type=at_least(1), default=7)
    add("--avx2", action="store_true", help="keep every library from using AVX-512")
    args = parser.parse_args()
    if args.avx2 and not _AVX2.items() <= os.environ.items():
        return subprocess.run(
            [sys.executable, "-m", "benchmarks.speed", *sys.argv[1:]], env=os.environ | _AVX2
        ).returncode

    torch.set_num_threads(1)
    inputs = Inputs(args.kitti.resolve(), args.nuscenes_scan, args.kitti_results, args.baseline, args.rounds)
    missed = False
    print(
        f"torch {torch.__version__}, {8 * VECTOR_BYTES}-bit vectors, {len(inputs.samples)} frames in {inputs.kitti}\n"
    )
    print("| What | Measured | Bar | From |\n|---|---|---|---|")
    for section in args.only:
        for figure in SECTIONS[section](inputs):
            print(figure, flush=True)
            missed |= not figure.met
    return missed


if __name__ == "__main__":
    try:
        sys.exit(main())
    except PcdetError as error:
        sys.exit(f"error: {error}")
