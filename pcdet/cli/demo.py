"""OpenPCDet's demo: `show` on every scan, under its flags."""

import argparse
import sys
from pathlib import Path

from pcdet.cli import arguments, show
from pcdet.errors import DataError

_USUAL_CONFIG = Path("cfgs/kitti_models/second.yaml")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data_path",
        type=Path,
        default=Path("demo_data"),
        metavar="PATH",
        help="a scan or a folder (default: %(default)s)",
    )
    add("--ext", default=".bin", help="of the scans in a folder (default: %(default)s)")
    show.add_output_arguments(parser)
    arguments.add_predictor_arguments(parser, "the config's")
    parser.set_defaults(frames=None, count=sys.maxsize, score_threshold=-float("inf"))


def run(args: argparse.Namespace) -> None:
    from pcdet.io.checkpoints import read_checkpoint

    folder = args.data_path
    args.scans = (
        sorted(path for path in folder.iterdir() if path.name.endswith(args.ext)) if folder.is_dir() else [folder]
    )
    if not args.scans:
        raise DataError(f"the folder has no {args.ext} files", path=folder, fix="give their suffix with --ext")
    if args.cfg is None and "config" not in read_checkpoint(args.ckpt):
        args.cfg = _USUAL_CONFIG
    show.run(args)
