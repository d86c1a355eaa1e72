"""Score result files from any detector."""

import argparse
from pathlib import Path

from pcdet.cli import inputs
from pcdet.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet evaluate`."""
    add = parser.add_argument
    # No `choices`: a plugin can add a benchmark, and listing them would load torch for `--help`.
    add(
        "--metric",
        default="kitti",
        metavar="NAME",
        help="kitti, nuscenes, waymo, argoverse2 or once (default: %(default)s)",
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
    add("--classes", nargs="+", metavar="NAME", help="for KITTI and ONCE (default: the official ones)")
    add("--json", type=Path, metavar="FILE", help="write the figures here")
    add("--plugin", type=Path, action="append", default=[], metavar="FILE", help="a Python file that adds a benchmark")


def run(args: argparse.Namespace) -> None:
    """Print the benchmark's table, and write its figures if asked."""
    from pcdet.evaluation.benchmarks import find_benchmark
    from pcdet.io.atomic import write_json

    inputs.load_plugins(args)
    scorer_class = find_benchmark(args.metric, "--metric")
    scores = scorer_class.score_files(args.labels, args.predictions, args.split, args.classes)
    log.info(scores.table)
    if args.json:
        write_json(args.json, scores.plain_metrics())
