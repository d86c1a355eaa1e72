"""Run an incident's batch again, unguarded, and name the first module that gives a non-finite value."""

import argparse
from pathlib import Path

from pcdet.cli import arguments
from pcdet.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_folder", type=Path, metavar="OUTPUT_DIR", help="the run's output folder, or its incidents.jsonl")
    add("--incident", type=arguments.at_least(1), metavar="LINE", help="default: the latest that cost a batch")
    add("--ckpt", type=Path, metavar="FILE", help="other weights than those of the incident")
    arguments.add_device_argument(parser)
    arguments.add_plugin_argument(parser)


def run(args: argparse.Namespace) -> None:
    from pcdet.runtime.devices import choose_device
    from pcdet.training.diagnostics.replay import replay

    arguments.load_plugins(args)
    folder = args.run_folder.parent if args.run_folder.is_file() else args.run_folder
    finding = replay(folder.absolute(), args.incident, args.ckpt, choose_device(args.device))
    log.info(f"The first non-finite value is in {finding}" if finding else "Every output and gradient is finite.")
