"""Parses the command line, and runs one command."""

import argparse
import sys
from collections.abc import Sequence

import pcdet
from pcdet.cli import (
    check,
    demo,
    doctor,
    evaluate,
    export,
    init,
    predict,
    prepare,
    replay,
    show,
    simulate,
    supervisor,
    test,
    train,
)
from pcdet.cli.garbage import few_full_collections
from pcdet.cli.reporting import run_reporting_errors
from pcdet.cpus import set_thread_defaults
from pcdet.streams import forgiving_standard_streams

_COMMANDS = {
    "init": init,
    "check": check,
    "train": train,
    "test": test,
    "predict": predict,
    "show": show,
    "export": export,
    "evaluate": evaluate,
    "prepare": prepare,
    "replay": replay,
    "simulate": simulate,
    "doctor": doctor,
    "demo": demo,
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pcdet", description="LiDAR 3D detection: training and evaluation.")
    parser.add_argument("--version", action="version", version=f"pcdet {pcdet.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    set_thread_defaults()
    with few_full_collections(last_thing=argv is None), forgiving_standard_streams() as output:
        argv = sys.argv[1:] if argv is None else list(argv)
        args = parse(argv)
        if args.command == "train":
            return supervisor.run_training(args, argv)
        status = run_reporting_errors(args)
        # What the other commands print is their result. A reader that closed the pipe has all that it wants.
        if output.outage.error and not isinstance(output.outage.error, BrokenPipeError):
            return status or 1
        return status


def main_of_supervised_process() -> int:
    with few_full_collections(last_thing=True), forgiving_standard_streams():
        return supervisor.run_as_child(parse(sys.argv[1:]))
