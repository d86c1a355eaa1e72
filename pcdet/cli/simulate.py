"""Write simulated LiDAR scenes in the KITTI layout."""

import argparse
from pathlib import Path

from pcdet.cli.arguments import at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="new, empty, or written by this command before")
    add("--train", type=at_least(1), default=240, metavar="N", help="frames (default: %(default)s)")
    add("--val", type=at_least(1), default=60, metavar="N", help="frames (default: %(default)s)")
    add("--seed", type=at_least(0), default=0, metavar="N", help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    from pcdet.datasets.simulated.kitti_layout import write_dataset

    write_dataset(args.folder, args.train, args.val, args.seed)
