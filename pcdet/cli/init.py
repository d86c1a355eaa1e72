"""Write a config from a folder of your own scans and labels."""

import argparse
import shlex
from pathlib import Path

from pcdet.cli.arguments import at_least
from pcdet.console import log
from pcdet.errors import DataError, PcdetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="the folder; it is only read")
    add("--out", type=Path, required=True, metavar="FILE", help="the YAML file to write")
    add("--size", choices=("small", "base"), help="small trains on a CPU in minutes (default: base if there is a GPU)")
    add("--head", choices=("center", "anchor"), default="center", help="default: %(default)s")
    add("--encoder", choices=("voxels", "pillars"), default="voxels", help="only pillars can be exported to ONNX")
    add("--classes", nargs="+", metavar="NAME", help="default: every name in the labels")
    add("--columns", type=at_least(3), metavar="N", help="values for each point of a .bin file (default: worked out)")
    add("--overwrite", action="store_true", help="replace --out if it exists")


def run(args: argparse.Namespace) -> None:
    if not args.data.is_dir():
        raise DataError("no such folder", path=args.data, fix="give the folder that holds the scans and their labels")
    if args.out.exists() and not args.overwrite:
        raise PcdetError("the file exists", path=args.out, fix="choose another --out, or add --overwrite")

    import torch

    from pcdet.autoconfig.config_text import config_text
    from pcdet.autoconfig.data_facts import study
    from pcdet.autoconfig.suggestion import suggest
    from pcdet.config.yaml_format import parse_yaml
    from pcdet.experiment import Experiment
    from pcdet.io.atomic import write_bytes

    size = args.size or ("base" if torch.cuda.is_available() else "small")
    facts = study(args.data.resolve(), args.classes, args.columns)
    text = config_text(facts, suggest(facts, size, args.head, args.encoder), args.out.absolute())
    Experiment(parse_yaml(text), args.out).build_model()  # what is written can be built
    write_bytes(args.out, text.encode())
    name = shlex.quote(str(args.out))
    log.info(f"Wrote {args.out}, with a {size} model. Next:\n  pcdet check --cfg {name}\n  pcdet train --cfg {name}")
