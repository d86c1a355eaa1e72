"""Write a pillar model as an ONNX file, and check it with onnxruntime."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pcdet.cli import arguments, inputs
from pcdet.console import log

if TYPE_CHECKING:
    from pcdet.structures.geometry import Array


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet export`."""
    parser.add_argument(
        "--ckpt", type=Path, required=True, metavar="FILE", help="a checkpoint of pcdet, or with --cfg of OpenPCDet"
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="the file to write (default: the checkpoint's name, with .onnx)"
    )
    parser.add_argument(
        "--scans", type=Path, nargs="+", default=[], metavar="SCAN", help="scans to check it on, beside made-up ones"
    )
    arguments.add_config_arguments(parser, required=False)
    parser.set_defaults(device="cpu", precision="float32")
    parser.set_defaults(origin=None, intensity_range=None, columns=None, fields=[], unit=None, rotation=None)


def run(args: argparse.Namespace) -> None:
    """Export the model, and print how well it agrees with torch."""
    from pcdet.export.onnx_model import export_onnx
    from pcdet.inference.writers import find_scans

    predictor = inputs.load_predictor(args)
    target = args.out or args.ckpt.with_suffix(".onnx")
    scans = find_scans(args.scans)

    def read_points() -> Iterator["Array"]:
        for scan in scans.values():
            points, _ = predictor.place(predictor.read(scan))
            yield points

    largest_error = export_onnx(predictor.model, predictor.experiment, read_points(), target)
    log.info(
        f"Wrote {target}. On scans of several sizes, "
        f"onnxruntime's boxes and scores are within {largest_error:.1g} of torch's"
    )
