"""Run an incident's batch again, unguarded, and name the first module that gives a non-finite value."""

import argparse
from functools import partial
from pathlib import Path

from pcdet.cli import arguments, inputs
from pcdet.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `pcdet replay`."""
    parser.add_argument(
        "run_folder", type=Path, metavar="OUTPUT_DIR", help="the run's output folder, or its incidents.jsonl"
    )
    parser.add_argument(
        "--incident",
        type=arguments.at_least(1),
        metavar="LINE",
        help="the incident's line in incidents.jsonl (default: the latest that cost a batch)",
    )
    parser.add_argument("--ckpt", type=Path, metavar="FILE", help="other weights than those of the incident")
    arguments.add_device_argument(parser)
    arguments.add_set_argument(parser)
    arguments.add_plugin_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Replay the incident, and print what it shows."""
    from pcdet.runtime.devices import choose_device
    from pcdet.training.diagnostics.replay import replay

    inputs.load_plugins(args)
    folder = args.run_folder
    if folder.is_file():
        folder = folder.parent

    override = partial(inputs.apply_overrides, words=args.set)
    finding = replay(folder.absolute(), args.incident, args.ckpt, choose_device(args.device), override)
    if finding:
        log.info(f"The first non-finite value is in {finding}")
    else:
        log.info("Every output and gradient is finite.")
