"""Write every n-th cloud of a ROS recording as a project for a labelling tool."""

import argparse
from pathlib import Path

from pcdet.cli import arguments
from pcdet.console import log, track
from pcdet.errors import PcdetError, counted

# Each tool's folder of scans, and that of its labels if it looks for one.
_LAYOUTS = {"sustechpoints": ("lidar", "label"), "labelcloud": ("pointclouds", "labels"), "cvat": ("pointcloud", None)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet extract`."""
    parser.add_argument(
        "recording", type=Path, metavar="BAG", help="a .bag, .mcap or .db3 file, or a ROS 2 bag's folder"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the project's folder")
    parser.add_argument(
        "--every",
        type=arguments.at_least(1),
        default=10,
        metavar="N",
        help="take the first cloud, and every N-th after it (default: %(default)s)",
    )
    parser.add_argument(
        "--tool", choices=_LAYOUTS, default="sustechpoints", help="whose folders to make (default: %(default)s)"
    )
    arguments.add_topic_argument(parser)
    arguments.add_fields_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Write the clouds as PCD files, in the sensor's frame, under their numbers in the recording."""
    from pcdet.io.ros.clouds import cloud_from_message
    from pcdet.io.ros.recordings import Recording, is_recording
    from pcdet.io.scans.pcd_writing import write_pcd

    if args.recording.exists() and not is_recording(args.recording):
        fix = "give a .bag, .mcap or .db3 file, or the folder of a ROS 2 bag"
        raise PcdetError("this is no ROS recording", path=args.recording, fix=fix)
    recording = Recording(args.recording, args.topic)
    scans_name, labels_name = _LAYOUTS[args.tool]
    folder: Path = args.out / scans_name
    if any(folder.glob("*")):
        raise PcdetError("the folder has files, which labels may refer to", path=folder, fix="choose another --out")

    numbers = range(0, len(recording), args.every)
    written = 0
    for number, _, message in track(recording.messages(numbers), "Extracting", len(numbers)):
        cloud = cloud_from_message(message, dict(args.fields), recording.path)
        if len(cloud) == 0:
            log.warning(f"{recording.path}: cloud {number} has no points, and is left out")
            continue
        write_pcd(folder / f"{number:06}.pcd", cloud)
        written += 1
    if written and labels_name:
        (args.out / labels_name).mkdir(exist_ok=True)
    log.info(f"Wrote {counted(written, 'scan')} of the {len(recording)} on {recording.topic} to {folder.absolute()}")
