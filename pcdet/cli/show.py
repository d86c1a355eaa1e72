"""Draw scans with their labels and detections, as PNG files or in a 3D viewer."""

import argparse
from pathlib import Path

from pcdet.cli import arguments
from pcdet.console import log
from pcdet.errors import PcdetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scans", type=Path, nargs="*", metavar="SCAN", help="files or folders (default: the frames of --cfg)")
    add("--split", choices=("train", "test"), default="test", help="of --cfg (default: %(default)s)")
    add("--frames", nargs="+", metavar="NAME", help="default: --count frames, evenly spread")
    add("--count", type=arguments.at_least(1), default=8, metavar="N", help="default: %(default)s")
    add_output_arguments(parser)
    arguments.add_predictor_arguments(parser, "suggested", required=False)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("pictures"), metavar="DIR", help="for the PNG files (default: %(default)s)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--viewer", action="store_true", help="open Rerun instead")
    where.add_argument("--rrd", type=Path, metavar="FILE", help="save a Rerun recording instead")


def run(args: argparse.Namespace) -> None:
    if not (args.scans or args.cfg):
        raise PcdetError("there is nothing to show", fix="give scans, a folder, or --cfg")

    from pcdet.inference.views import Choice, views_of_files, views_of_source
    from pcdet.visualization.birds_eye import draw_views
    from pcdet.visualization.rerun_viewer import record_views

    predictor = arguments.load_predictor(args) if args.ckpt else None
    choice = Choice(
        args.frames, args.count, predictor, "suggested" if args.score_threshold is None else args.score_threshold
    )
    if args.scans:
        views = views_of_files(args.scans, choice, args.columns)
    else:
        views = views_of_source(arguments.load_experiment(args).source(args.split == "train"), choice)
    if args.viewer or args.rrd:
        record_views(views, args.rrd)
        log.info(f"Open it with: rerun {args.rrd}" if args.rrd else "The frames are in the viewer")
        return
    for view in views:
        draw_views([view], None, "", path := args.out / f"{view.title}.png")
        boxes = f"{len(view.labels.names)} labels, {len(view.detections.names)} detections"
        log.info(f"{path}: {len(view.points):,} points, {boxes}")
