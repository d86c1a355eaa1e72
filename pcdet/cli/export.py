"""Write a pillar model as an ONNX file, and check it with onnxruntime."""

import argparse
from pathlib import Path

from pcdet.cli import arguments
from pcdet.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ckpt", type=Path, required=True, metavar="FILE")
    add("--out", type=Path, metavar="FILE", help="default: the checkpoint's name, with .onnx")
    add("--scans", type=Path, nargs="+", default=[], metavar="SCAN", help="to check on, beside made-up ones")
    arguments.add_config_arguments(parser, required=False)
    parser.set_defaults(device="cpu", origin=None, intensity_range=None, columns=None)


def run(args: argparse.Namespace) -> None:
    from pcdet.export.onnx_model import export_onnx
    from pcdet.inference.writers import find_scans

    predictor, path = arguments.load_predictor(args), args.out or args.ckpt.with_suffix(".onnx")
    scans = (predictor.place(predictor.read(scan))[0] for scan in find_scans(args.scans).values())
    worst = export_onnx(predictor.model, predictor.experiment, scans, path)
    log.info(
        f"Wrote {path}. On scans of several sizes, onnxruntime's boxes and scores are within {worst:.1g} of torch's"
    )
