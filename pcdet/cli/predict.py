"""Find objects in scans, with a checkpoint alone."""

import argparse
from pathlib import Path

from pcdet.cli import arguments, inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet predict`."""
    parser.add_argument("scans", type=Path, nargs="+", metavar="SCAN", help="files, or folders of them")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("predictions"),
        metavar="DIR",
        help="the folder that gets a file for each scan (default: %(default)s)",
    )
    parser.add_argument(
        "--format",
        default="json",
        metavar="NAME",
        help="json, which alone has scores; or text, sustechpoints, labelcloud, supervisely or another label format "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files in --out that are not earlier predictions in json"
    )
    arguments.add_predictor_arguments(parser, "the config's for json, otherwise suggested")


def run(args: argparse.Namespace) -> None:
    """Write a file of detections for each scan."""
    from pcdet.cli.predict_files import predict_files
    from pcdet.inference.writers import find_scans

    scans = find_scans(args.scans)
    predictor = inputs.load_predictor(args)
    threshold = args.score_threshold
    if threshold is None and args.format != "json":  # a label file has no scores to filter by later
        threshold = "suggested"
    predict_files(predictor, scans, args.out, args.format, threshold, args.overwrite)
