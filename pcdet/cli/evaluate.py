"""Score result files from any detector."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pcdet.cli import inputs
from pcdet.console import log
from pcdet.errors import PcdetError

if TYPE_CHECKING:
    from pcdet.evaluation import Scores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet evaluate`."""
    add = parser.add_argument
    # No `choices`: a plugin can add a benchmark, and listing them would load torch for `--help`.
    add(
        "--metric",
        default="kitti",
        metavar="NAME",
        help="kitti, nuscenes, waymo, argoverse2, once, or lidar for any labels and predictions (default: %(default)s)",
    )
    add(
        "--labels",
        type=Path,
        required=True,
        metavar="PATH",
        help="the benchmark's labels, such as a folder with KITTI's file for each frame; its page says which",
    )
    add(
        "--predictions",
        type=Path,
        required=True,
        metavar="PATH",
        help="the detections, as the benchmark takes them",
    )
    add(
        "--split",
        type=Path,
        metavar="FILE",
        help="a list of the frames or recordings to score, or a split's name (default: as the benchmark's page says)",
    )
    add(
        "--classes",
        nargs="+",
        metavar="NAME",
        help="for KITTI, ONCE and lidar (default: the official ones, or the labels')",
    )
    add("--json", type=Path, metavar="FILE", help="write the figures here")
    add(
        "--report", type=Path, metavar="FILE", help="for lidar: the HTML page (default: report.html, beside any --json)"
    )
    add("--plugin", type=Path, action="append", default=[], metavar="FILE", help="a Python file that adds a benchmark")


def run(args: argparse.Namespace) -> None:
    """Print the benchmark's table, and write its figures if asked."""
    from pcdet.evaluation.benchmarks import find_benchmark
    from pcdet.io.atomic import write_json

    inputs.load_plugins(args)
    scorer_class = find_benchmark(args.metric, "--metric")
    if args.metric == "lidar":
        scores = _score_with_report(args)
    elif args.report:
        raise PcdetError("--report is for --metric lidar", fix="use that metric, or leave the flag out")
    else:
        scores = scorer_class.score_files(args.labels, args.predictions, args.split, args.classes)
    log.info(scores.table)
    if args.json:
        write_json(args.json, scores.plain_metrics())


def _score_with_report(args: argparse.Namespace) -> "Scores":
    from pcdet.evaluation.lidar.files import read_evaluated_frames
    from pcdet.evaluation.lidar.scorer import LidarScorer
    from pcdet.evaluation.report.page import REPORT_NAME, START, write_report

    target = args.report or (args.json.parent if args.json else Path()) / REPORT_NAME
    if not args.report and target.is_file() and not target.read_bytes().startswith(START):
        raise PcdetError("the file exists, and is not pcdet's report", path=target, fix="name another with --report")
    frames = read_evaluated_frames(args.labels, args.predictions, args.split, args.classes)
    scores = LidarScorer.score_frames(frames)
    write_report(target, f"{args.predictions.absolute().name} on {len(frames.names)} frames", scores.table, frames, {})
    log.info(f"The report is {target.absolute()}")
    return scores
