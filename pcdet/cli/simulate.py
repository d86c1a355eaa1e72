"""Write simulated LiDAR scenes, with labels."""

import argparse
from pathlib import Path

from pcdet.cli.arguments import at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet simulate`."""
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="a folder that is new, empty, or written by this command before"
    )
    parser.add_argument(
        "--layout",
        choices=("kitti", "nuscenes", "custom", "cameras", "bag"),
        default="kitti",
        help="the data set whose files are imitated; cameras has images of red and blue cars, and bag is "
        "one drive as a ROS 2 recording (default: %(default)s)",
    )
    parser.add_argument(
        "--train", type=at_least(1), default=240, metavar="N", help="training frames (default: %(default)s)"
    )
    parser.add_argument(
        "--val", type=at_least(1), default=60, metavar="N", help="validation frames (default: %(default)s)"
    )
    parser.add_argument(
        "--seed", type=at_least(0), default=0, metavar="N", help="decides the scenes (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    """Write the data set."""
    from pcdet.datasets.simulated import bag_layout, camera_layout, custom_layout, kitti_layout, nuscenes_layout

    layouts = {
        "kitti": kitti_layout,
        "nuscenes": nuscenes_layout,
        "custom": custom_layout,
        "cameras": camera_layout,
        "bag": bag_layout,
    }
    layouts[args.layout].write_dataset(args.folder, args.train, args.val, args.seed)
