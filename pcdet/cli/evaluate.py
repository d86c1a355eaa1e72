"""Score result files from any detector."""

import argparse
from pathlib import Path

from pcdet.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--metric", choices=("kitti",), default="kitti")
    add("--labels", type=Path, required=True, metavar="DIR", help="one KITTI label file for each frame")
    add("--predictions", type=Path, required=True, metavar="DIR", help="the same, with a score at the end of each line")
    add(
        "--split",
        type=Path,
        metavar="FILE",
        help="the frames to score (default: those with a prediction file, or all if 90%% have one)",
    )
    add("--classes", nargs="+", metavar="NAME", help="default: Car, Pedestrian and Cyclist, where they occur")
    add("--json", type=Path, metavar="FILE", help="write the figures here")


def run(args: argparse.Namespace) -> None:
    from pcdet.evaluation.kitti_files import evaluate_folders
    from pcdet.io.atomic import write_json

    report = evaluate_folders(args.labels, args.predictions, args.split, args.classes)
    log.info(str(report))
    if args.json:
        write_json(args.json, report.metrics())
