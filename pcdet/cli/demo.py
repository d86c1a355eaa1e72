"""OpenPCDet's demo: `show` on every scan, under its flags."""

import argparse
import math
import sys
from pathlib import Path

from pcdet.cli import arguments, show
from pcdet.errors import DataError

_DEFAULT_CONFIG = Path("cfgs/kitti_models/second.yaml")  # OpenPCDet's, for its checkpoints, which carry none


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet demo`."""
    parser.add_argument(
        "--data_path",
        type=Path,
        default=Path("demo_data"),
        metavar="PATH",
        help="a scan, or a folder of them (default: %(default)s)",
    )
    parser.add_argument("--ext", default=".bin", help="the suffix of the scans in a folder (default: %(default)s)")
    show.add_output_arguments(parser)
    arguments.add_predictor_arguments(parser, "the config's")
    parser.set_defaults(frames=None, count=sys.maxsize, score_threshold=-math.inf, topic=None, mounting=None)


def run(args: argparse.Namespace) -> None:
    """Complete the arguments of `show`, and run that."""
    from pcdet.io.checkpoints import read_checkpoint

    args.scans = _find_scans(args.data_path, args.ext)
    if args.ckpt and args.cfg is None and "config" not in read_checkpoint(args.ckpt):
        args.cfg = _DEFAULT_CONFIG
    show.run(args)


def _find_scans(path: Path, suffix: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    scans = sorted(file for file in path.iterdir() if file.name.endswith(suffix))
    if not scans:
        raise DataError(f"the folder has no {suffix} files", path=path, fix="give their suffix with --ext")
    return scans
