"""Turns the errors and warnings that the user can act on into short messages."""

import argparse
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pcdet.console import log, log_to_terminal
from pcdet.errors import ConfigError, PcdetError
from pcdet.io.leases import leases_ending

INTERRUPTED = 130  # the exit status after Ctrl-C, as shells give it

_NUMBER = re.compile(r"[-+.,\de]*\d")


def run_reporting_errors(args: argparse.Namespace) -> int:
    """Run the parsed command, and return its exit status.

    A `PcdetError` is printed as a message. Any other error is a bug, and keeps its traceback.
    """
    config_file = getattr(args, "cfg", None)  # not every command has the flag
    with log_to_terminal(), _warnings_in_log(config_file), leases_ending():
        try:
            return args.run(args) or 0
        except PcdetError as error:
            if isinstance(error, ConfigError) and error.path is None:
                error.path = config_file
            sys.stderr.write(f"error: {error}\n")  # in one piece, since several ranks may say it at once
            return 1
        except KeyboardInterrupt:
            return INTERRUPTED


@contextmanager
def _warnings_in_log(config_file: Path | None) -> Iterator[None]:
    """Within the block, pcdet's warnings go to the log, once for each topic. Others are shown as usual."""
    topics_shown: set[str] = set()
    show_as_usual = warnings.showwarning

    def show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if not isinstance(message, PcdetError):
            show_as_usual(message, *args, **kwargs)
            return

        topic = _topic(message)
        if topic in topics_shown:
            return
        topics_shown.add(topic)
        if config_file and isinstance(message, ConfigError):
            log.warning(f"{config_file}: {message}")
        else:
            log.warning(str(message))

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def _topic(warning: PcdetError) -> str:
    """Each key of a config is a topic. What is said of one scan is not repeated for the next, with other numbers."""
    if isinstance(warning, ConfigError):
        return str(warning)
    return _NUMBER.sub("", warning.problem)
