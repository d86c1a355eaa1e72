"""The `pcdet` command. Heavy imports wait until a command runs, so that `--help` answers at once."""

from pcdet.cli.commands import main

__all__ = ["main"]
