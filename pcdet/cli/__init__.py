"""The `pcdet` command.

Each command is a module with `add_arguments`, which declares its flags, and `run`, which calls the library. Heavy
imports wait until a command runs, so that `--help` answers at once, and the supervisor of a training run stays small.
"""

from pcdet.cli.commands import main

__all__ = ["main"]
