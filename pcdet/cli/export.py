"""Write a one-stage model as an ONNX file, and check it with onnxruntime."""

import argparse
from pathlib import Path

from pcdet.cli import arguments, inputs
from pcdet.console import log
from pcdet.errors import PcdetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet export`."""
    arguments.add_model_arguments(parser, required=True, kinds="a checkpoint of pcdet, or with --cfg of OpenPCDet")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="the file to write (default: the checkpoint's name, with .onnx)"
    )
    parser.add_argument(
        "--scans", type=Path, nargs="+", default=[], metavar="SCAN", help="scans to check it on, beside made-up ones"
    )
    parser.add_argument(
        "--end_to_end", action="store_true", help="take raw points and give the final boxes, with NMS inside the file"
    )
    arguments.add_config_arguments(parser, required=False)
    parser.set_defaults(device="cpu", precision="float32")
    arguments.add_scan_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Export the model, and print how well it agrees with torch."""
    from pcdet.export.onnx_model import export_onnx
    from pcdet.export.whole_model import export_end_to_end
    from pcdet.inference.exported import is_exported
    from pcdet.inference.writers import find_scans

    if args.ckpt and is_exported(args.ckpt):
        raise PcdetError("this is an exported file already", path=args.ckpt, fix="give the checkpoint")
    target = args.out or (args.ckpt or Path("starter")).with_suffix(".onnx")
    predictor = inputs.load_predictor(args)
    clouds = map(predictor.read, find_scans(args.scans).values())

    if args.end_to_end:
        error, boxes, unmatched = export_end_to_end(predictor, clouds, target)
        compared = f"raw predictions and {boxes - min(boxes, unmatched)} of {boxes} final boxes"
    else:
        points = (predictor.place(cloud)[0] for cloud in clouds)
        error = export_onnx(predictor.model, predictor.experiment, points, target)
        compared = "boxes and scores"
    log.info(f"Wrote {target}. On scans of several sizes, onnxruntime's {compared} are within {error:.1g} of torch's")
