"""Write a config from a folder of your own scans and labels."""

import argparse
import shlex
from pathlib import Path

from pcdet.cli.arguments import add_fields_argument, add_plugin_argument, at_least
from pcdet.cli.inputs import METRES_PER_UNIT, load_plugins
from pcdet.console import log
from pcdet.errors import DataError, PcdetError

_MANY_FRAMES = 2000  # enough to train a large model from random weights


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet init`."""
    parser.add_argument("data", type=Path, metavar="DATA", help="the folder of scans and labels; it is only read")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the YAML file to write")
    parser.add_argument(
        "--size",
        choices=("small", "base"),
        help="the model's size; small trains on a CPU in minutes (default: base for thousands of frames and a GPU)",
    )
    parser.add_argument(
        "--head",
        choices=("vote", "center", "anchor"),
        help="the kind of head; vote fine-tunes the starter model (default: vote if small and on voxels, else center)",
    )
    parser.add_argument("--no_pretrained", action="store_true", help="start from random weights, and train for longer")
    parser.add_argument(
        "--encoder",
        choices=("voxels", "pillars"),
        default="voxels",
        help="how points are grouped (default: %(default)s)",
    )
    parser.add_argument(
        "--classes", nargs="+", metavar="NAME", help="the classes to detect (default: every name in the labels)"
    )
    parser.add_argument(
        "--columns", type=at_least(3), metavar="N", help="values for each point of a .bin file (default: worked out)"
    )
    add_fields_argument(parser)
    parser.add_argument(
        "--label_format", nargs="+", default=[], metavar="NAME", help="that of the label files (default: worked out)"
    )
    parser.add_argument("--label_folder", metavar="NAME", help="the folder of labels, if there are several")
    parser.add_argument("--unit", choices=METRES_PER_UNIT, help="that of the labels (default: worked out)")
    add_plugin_argument(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")


def run(args: argparse.Namespace) -> None:
    """Study the data, write the config, and print the next commands."""
    if not args.data.is_dir():
        raise DataError("no such folder", path=args.data, fix="give the folder that holds the scans and their labels")
    if args.out.exists() and not args.overwrite:
        raise PcdetError("the file exists", path=args.out, fix="choose another --out, or add --overwrite")
    if args.head == "vote" and args.encoder == "pillars":
        raise PcdetError("--head vote needs voxels", fix="leave out --encoder pillars, or choose another --head")

    from pcdet.autoconfig.config_text import config_text
    from pcdet.autoconfig.data_facts import Hints, study
    from pcdet.autoconfig.suggestion import suggest
    from pcdet.config.yaml_format import parse_yaml
    from pcdet.experiment import Experiment
    from pcdet.io.atomic import write_bytes

    load_plugins(args)
    hints = Hints(
        classes=args.classes,
        columns=args.columns,
        fields=dict(args.fields),
        label_formats=args.label_format,
        label_folder=args.label_folder,
        scale=METRES_PER_UNIT.get(args.unit),
    )
    facts = study(args.data.resolve(), hints)
    size = args.size or _default_size(facts.num_training_frames)
    head = args.head or _default_head(size, args.encoder)
    suggestion = suggest(facts, size, head, args.encoder, pretrained=not args.no_pretrained)
    text = config_text(facts, suggestion, args.out.absolute())
    Experiment(parse_yaml(text), args.out).build_model()  # what is written can be built
    write_bytes(args.out, text.encode())

    name = shlex.quote(str(args.out))
    name += "".join(f" --plugin {shlex.quote(str(path))}" for path in args.plugin)
    model = f"a {size} model"
    if "PRETRAINED" in suggestion.model:
        model += " that starts from the starter's weights"
    log.info(f"Wrote {args.out}, with {model}. Next:\n  pcdet check --cfg {name}\n  pcdet train --cfg {name}")


def _default_size(training_frames: int) -> str:
    import torch

    if training_frames >= _MANY_FRAMES and torch.cuda.is_available():
        return "base"
    return "small"


def _default_head(size: str, encoder: str) -> str:
    if size == "small" and encoder == "voxels":
        return "vote"
    return "center"
