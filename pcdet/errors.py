"""Errors that the user can fix. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


class PcdetError(Exception):
    """What is wrong, where, and the change that fixes it."""

    def __init__(
        self, problem: str, *, path: Path | None = None, line: int | None = None, fix: str | None = None
    ) -> None:
        super().__init__(problem)
        self.problem, self.path, self.line, self.fix = problem, path, line, fix

    def __str__(self) -> str:
        place = "" if self.path is None else f"{self.path}:{self.line}: " if self.line else f"{self.path}: "
        return place + self.problem + (f"\n  fix: {self.fix}" if self.fix else "")


class ConfigError(PcdetError):
    """A setting is missing, malformed or does not fit the others."""


class DataError(PcdetError):
    """A file or folder of a data set is missing or malformed."""


class CheckpointError(PcdetError):
    """A checkpoint cannot be read, or does not fit the model."""


class TrainingStopped(PcdetError):
    """Going on would be pointless. The weights are those of the last good step."""


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PcdetError(f"{purpose} needs {module}", fix=f"install the extra: pip install 'pcdet[{extra}]'") from error


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is most likely a misspelling of."""
    spellings = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), spellings, n=1)
    return spellings[matches[0]] if matches else None


def first_few(items: Sequence[object], shown: int = 3) -> str:
    """'a, b, c and 7 more'."""
    text = ", ".join(str(item) for item in items[:shown])
    return text if len(items) <= shown else f"{text} and {len(items) - shown} more"


def raise_together(errors: Sequence[PcdetError], shown: int = 5) -> None:
    """Raise the first error, if there is one, with a line for the next few: one run then shows the extent."""
    if len(errors) > 1:
        first, others = errors[0], [str(error).splitlines()[0] for error in errors[1:shown]]
        others += [f"and {len(errors) - shown} more"] if len(errors) > shown else []
        listed = "".join(f"\n    {line}" for line in others)
        raise type(first)(f"{first.problem}\n  Also:{listed}", path=first.path, line=first.line, fix=first.fix)
    if errors:
        raise errors[0]
