"""Errors that the user can fix. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType

__all__ = ["CheckpointError", "ConfigError", "DataError", "PcdetError"]


class PcdetError(Exception):
    """What is wrong, where, and the change that fixes it. As text it is `path:line: problem`, and a line `fix: ...`.

    Args:
        problem: What is wrong.
        path: The file or folder that is at fault.
        line: The line in that file, counted from 1.
        fix: What the user can do about it.

    Attributes:
        problem: What is wrong.
        path: The file or folder, or None.
        line: The line, or None.
        fix: The advice, or None.
    """

    def __init__(
        self, problem: str, *, path: Path | None = None, line: int | None = None, fix: str | None = None
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.path = path
        self.line = line
        self.fix = fix

    def __str__(self) -> str:
        text = self._place() + self.problem
        if self.fix:
            text += f"\n  fix: {self.fix}"
        return text

    def _place(self) -> str:
        if self.path is None:
            return ""
        if self.line:
            return f"{self.path}:{self.line}: "
        return f"{self.path}: "


class ConfigError(PcdetError):
    """A setting is missing, malformed or does not fit the others."""


class DataError(PcdetError):
    """A file or folder of a data set is missing or malformed."""


class CheckpointError(PcdetError):
    """A checkpoint cannot be read, or does not fit the model."""


class TrainingStopped(PcdetError):
    """Going on would be pointless. The weights are those of the last good step."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say that `purpose` needs it, and which `extra` of pcdet installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PcdetError(f"{purpose} needs {module}", fix=f"install the extra: pip install 'pcdet[{extra}]'") from error


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is most likely a misspelling of, or None if none is close."""
    spellings = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), spellings, n=1)
    if not matches:
        return None
    return spellings[matches[0]]


def counted(number: int, noun: str) -> str:
    """A number with its noun, as in '1 scan' and '2 scans'."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}s"


def first_few(items: Sequence[object], shown: int = 3) -> str:
    """List items for a message, as in 'a, b, c and 7 more'."""
    text = ", ".join(str(item) for item in items[:shown])
    if len(items) > shown:
        text += f" and {len(items) - shown} more"
    return text


def raise_together(errors: Sequence[PcdetError], shown: int = 5) -> None:
    """Raise the first error, if there is one, with a line for the next few: one run then shows the extent."""
    if not errors:
        return
    first = errors[0]
    if len(errors) == 1:
        raise first

    lines = [str(error).splitlines()[0] for error in errors[1:shown]]
    if len(errors) > shown:
        lines.append(f"and {len(errors) - shown} more")
    others = "".join(f"\n    {line}" for line in lines)
    raise type(first)(f"{first.problem}\n  Also:{others}", path=first.path, line=first.line, fix=first.fix)
