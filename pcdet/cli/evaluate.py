"""Score result files from any detector."""

import argparse
from pathlib import Path

from pcdet.console import log
from pcdet.errors import PcdetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--metric", choices=("kitti", "nuscenes"), default="kitti")
    add(
        "--labels",
        type=Path,
        required=True,
        metavar="DIR",
        help="a KITTI label file for each frame, or nuScenes' tables",
    )
    add(
        "--predictions", type=Path, required=True, metavar="PATH", help="the same with scores, or nuScenes' result file"
    )
    add(
        "--split",
        type=Path,
        metavar="FILE",
        help="a list of the frames or scenes to score, or one of nuScenes' splits (default: those with predictions)",
    )
    add("--classes", nargs="+", metavar="NAME", help="default: Car, Pedestrian and Cyclist, where they occur")
    add("--json", type=Path, metavar="FILE", help="write the figures here")


def run(args: argparse.Namespace) -> None:
    from pcdet.evaluation.kitti.files import evaluate_folders
    from pcdet.evaluation.nuscenes.files import evaluate_result_file
    from pcdet.io.atomic import write_json

    if args.metric == "nuscenes" and args.classes:
        raise PcdetError("the nuScenes metric always has its ten classes", fix="leave out --classes")
    files = args.labels, args.predictions, args.split
    report = evaluate_result_file(*files) if args.metric == "nuscenes" else evaluate_folders(*files, args.classes)
    log.info(str(report))
    if args.json:
        write_json(args.json, report.metrics())
