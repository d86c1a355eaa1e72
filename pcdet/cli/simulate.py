"""Write simulated LiDAR scenes, with labels."""

import argparse
import importlib
from pathlib import Path

from pcdet.cli.arguments import at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="new, empty, or written by this command before")
    add("--layout", choices=("kitti", "nuscenes", "custom"), default="kitti", help="default: %(default)s")
    add("--train", type=at_least(1), default=240, metavar="N", help="frames (default: %(default)s)")
    add("--val", type=at_least(1), default=60, metavar="N", help="frames (default: %(default)s)")
    add("--seed", type=at_least(0), default=0, metavar="N", help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    writer = importlib.import_module(f"pcdet.datasets.simulated.{args.layout}_layout")
    writer.write_dataset(args.folder, args.train, args.val, args.seed)
