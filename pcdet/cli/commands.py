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
    extract,
    init,
    predict,
    prepare,
    replay,
    show,
    simulate,
    supervisor,
    test,
    track,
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
    "track": track,
    "extract": extract,
    "export": export,
    "evaluate": evaluate,
    "prepare": prepare,
    "replay": replay,
    "simulate": simulate,
    "doctor": doctor,
    "demo": demo,
}


def build_parser() -> argparse.ArgumentParser:
    """Make the parser of all commands. A command's help is its module's docstring."""
    parser = argparse.ArgumentParser(prog="pcdet", description="LiDAR 3D detection: training and evaluation.")
    parser.add_argument("--version", action="version", version=f"pcdet {pcdet.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. The result's `run` is the function that carries out the command."""
    return build_parser().parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a `pcdet` command, as from a shell.

    An error that the user can fix is printed, and not raised.

    Args:
        argv: The words after `pcdet`, such as `["train", "--cfg", "model.yaml"]`. By default they are the process's.

    Returns:
        The exit status, which is 0 for success.

    Raises:
        SystemExit: After `--help` and `--version`, and for arguments that cannot be parsed.
    """
    set_thread_defaults()
    is_whole_program = argv is None
    if argv is None:
        argv = sys.argv[1:]

    with few_full_collections(ends_process=is_whole_program), forgiving_standard_streams() as output:
        args = parse(argv)
        if args.command == "train":
            return supervisor.run_training(args, argv)
        status = run_reporting_errors(args)

        # What the other commands print is their result. A reader that closed the pipe has all that it wants.
        write_error = output.outage.error
        if write_error and not isinstance(write_error, BrokenPipeError):
            return status or 1
        return status


def main_of_supervised_process() -> int:
    """What the supervisor's child runs in place of `main`."""
    with few_full_collections(ends_process=True), forgiving_standard_streams():
        return supervisor.run_as_child(parse(sys.argv[1:]))
