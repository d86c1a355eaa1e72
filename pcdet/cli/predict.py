"""Find objects in scans, with a checkpoint or with the starter model."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pcdet.cli import arguments, inputs
from pcdet.errors import PcdetError

if TYPE_CHECKING:
    from pcdet.inference import Predictor
    from pcdet.inference.outputs import Output
    from pcdet.inference.scan_sequences import ScanSequence


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet predict`."""
    parser.add_argument("scans", type=Path, nargs="+", metavar="SCAN", help="files, folders of them, or ROS recordings")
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
        help="json; bag, for a ROS 2 bag; or without scores text, sustechpoints, labelcloud, supervisely or another "
        "label format (default: %(default)s)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files in --out that are not earlier predictions in json"
    )
    parser.add_argument("--track", action="store_true", help="give each object one id in all scans of a sequence")
    default_threshold = "the config's for json from --ckpt without --track, otherwise suggested"
    arguments.add_predictor_arguments(parser, default_threshold, required=False)
    arguments.add_recording_arguments(parser)
    arguments.add_timing_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Write the detections of each scan."""
    from pcdet.cli.predict_files import PredictOptions, predict_files
    from pcdet.inference.scan_sequences import find_sequences
    from pcdet.inference.tracking.live import Timing

    sequences = find_sequences(args.scans, args.topic)
    if (args.poses or args.period) and not args.track:
        raise PcdetError("--poses and --period are for tracking", fix="add --track, or leave them out")
    if args.poses and len(sequences) > 1:
        raise PcdetError(f"--poses is for one sequence, not {len(sequences)}", fix="run them one after the other")
    if args.format == "bag" and (len(sequences) > 1 or sequences[0].recording is None):
        raise PcdetError("--format bag is for the clouds of one ROS recording", fix="give one, or another --format")

    predictor = inputs.load_predictor(args)
    threshold = args.score_threshold
    is_filtered_later = args.format == "json" and args.ckpt  # by whoever reads the scores
    if threshold is None and not is_filtered_later:
        threshold = "suggested"
    timing = Timing(args.period, args.poses) if args.track else None
    options = PredictOptions(threshold, inputs.mounting_source(args), timing)
    predict_files(predictor, sequences, _open_output(args, predictor, sequences), options)


def _open_output(args: argparse.Namespace, predictor: "Predictor", sequences: Sequence["ScanSequence"]) -> "Output":
    from pcdet.inference.outputs import BagOutput, FileOutput
    from pcdet.inference.prelabels import PrelabelWriter
    from pcdet.inference.writers import JsonWriter

    if args.format == "bag":
        return BagOutput(args.out)
    writer: JsonWriter | PrelabelWriter = JsonWriter()
    if args.format != "json":
        convention = predictor.data_settings.label_settings
        writer = PrelabelWriter(args.format, args.out, convention, predictor.scale, args.track)
    scans = {name: path for sequence in sequences for name, path in sequence.paths.items()}
    return FileOutput(writer, args.out, scans, args.overwrite)
