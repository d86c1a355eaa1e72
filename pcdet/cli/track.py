"""Give stored detections track ids: pcdet's predictions, KITTI tracking files, or nuScenes results."""

import argparse
from pathlib import Path

from pcdet.cli import arguments
from pcdet.cli.inputs import METRES_PER_UNIT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet track`."""
    parser.add_argument(
        "detections",
        type=Path,
        metavar="DIR",
        help="a folder of predictions in json, or of KITTI tracking files; with --tables, a nuScenes result file",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the tracked files")
    parser.add_argument(
        "--offline",
        action="store_true",
        help="use hindsight: judge each track whole, fill its gaps, and give it one size, as for pre-labelling",
    )
    parser.add_argument(
        "--score_threshold",
        type=float,
        metavar="X",
        help="the score that starts a track, and that its mean must reach (default: 0.3 for predictions, 0.1 for "
        "nuScenes, and for KITTI's files one for each class that is worked out from them)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files in --out")
    parser.add_argument(
        "--tables", type=Path, metavar="DIR", help="nuScenes' folder of tables, such as v1.0-trainval, for a submission"
    )
    arguments.add_timing_arguments(parser)

    group = parser.add_argument_group("for pcdet's predictions")
    group.add_argument(
        "--format", default="json", metavar="NAME", help="json, or a label format with track ids (default: %(default)s)"
    )
    group.add_argument("--unit", choices=METRES_PER_UNIT, default="m", help="that of the boxes (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    """Write the detections that are in tracks, in the form in which they came."""
    from pcdet.cli.track_files import track_files

    track_files(args)
