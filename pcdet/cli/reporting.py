"""Turns errors that the user can fix into short messages."""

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

INTERRUPTED = 130


def run_reporting_errors(args: argparse.Namespace) -> int:
    """Any other error is a bug, and keeps its traceback."""
    config_file = getattr(args, "cfg", None)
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
    shown: set[str] = set()
    with warnings.catch_warnings():
        usual = warnings.showwarning

        def show(message: Warning | str, *details: Any, **more: Any) -> None:
            if not isinstance(message, PcdetError):
                usual(message, *details, **more)
            elif (kind := _kind(message)) not in shown:
                shown.add(kind)
                log.warning(
                    f"{config_file}: {message}" if config_file and isinstance(message, ConfigError) else str(message)
                )

        warnings.showwarning = show
        yield


def _kind(warning: PcdetError) -> str:
    """What is said of one scan is not repeated for the next."""
    return str(warning) if isinstance(warning, ConfigError) else re.sub(r"[-+.,\de]*\d", "", warning.problem)
