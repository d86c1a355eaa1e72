"""Draw scans with their labels and detections, as PNG files or in a 3D viewer."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pcdet.cli import arguments, inputs
from pcdet.console import log
from pcdet.errors import PcdetError

if TYPE_CHECKING:
    from pcdet.visualization.view import View


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet show`."""
    parser.add_argument(
        "scans",
        type=Path,
        nargs="*",
        metavar="SCAN",
        help="files, folders or ROS recordings (default: the frames of --cfg)",
    )
    parser.add_argument(
        "--split", choices=("train", "test"), default="test", help="which frames of --cfg (default: %(default)s)"
    )
    parser.add_argument(
        "--frames", nargs="+", metavar="NAME", help="the frames to show (default: --count frames, evenly spread)"
    )
    parser.add_argument(
        "--count",
        type=arguments.at_least(1),
        default=8,
        metavar="N",
        help="how many frames to show, if none are named (default: %(default)s)",
    )
    add_output_arguments(parser)
    arguments.add_predictor_arguments(parser, "suggested", required=False)
    arguments.add_recording_arguments(parser)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that choose between pictures and the viewer."""
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("pictures"),
        metavar="DIR",
        help="the folder for the PNG files (default: %(default)s)",
    )
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--viewer", action="store_true", help="open Rerun instead")
    group.add_argument("--rrd", type=Path, metavar="FILE", help="save a Rerun recording instead")


def run(args: argparse.Namespace) -> None:
    """Show the chosen frames."""
    if not (args.scans or args.cfg):
        raise PcdetError("there is nothing to show", fix="give scans, a folder, or --cfg")

    views = _choose_views(args)
    if args.viewer or args.rrd:
        _send_to_viewer(views, args.rrd)
    else:
        _save_pictures(views, args.out)


def _choose_views(args: argparse.Namespace) -> Iterable["View"]:
    from pcdet.inference.scan_sequences import find_sequences, recordings_at
    from pcdet.inference.views import ViewOptions, views_of_files, views_of_sequences, views_of_source

    predictor = None
    if args.ckpt or args.starter:
        predictor = inputs.load_predictor(args)
    threshold = args.score_threshold
    if threshold is None:
        threshold = "suggested"
    options = ViewOptions(args.frames, args.count, predictor, threshold)

    if args.scans and (args.topic or any(map(recordings_at, args.scans))):
        sequences = find_sequences(args.scans, args.topic)
        return views_of_sequences(sequences, options, args.columns, dict(args.fields), inputs.mounting_source(args))
    if args.scans:
        return views_of_files(args.scans, options, args.columns, dict(args.fields))
    with inputs.open_experiment(args) as experiment:
        source = experiment.source(training=args.split == "train")
    return views_of_source(source, options)


def _send_to_viewer(views: Iterable["View"], recording: Path | None) -> None:
    from pcdet.visualization.rerun_viewer import record_views

    record_views(views, recording)
    if recording:
        log.info(f"Open it with: rerun {recording}")
    else:
        log.info("The frames are in the viewer")


def _save_pictures(views: Iterable["View"], folder: Path) -> None:
    from pcdet.visualization.birds_eye import draw_views

    for view in views:
        path = folder / f"{view.title}.png"
        draw_views([view], None, "", path)
        boxes = f"{len(view.labels.names)} labels, {len(view.detections.names)} detections"
        log.info(f"{path}: {len(view.points):,} points, {boxes}")
