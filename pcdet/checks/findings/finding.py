"""The result of one check."""

from collections.abc import Sequence
from typing import NamedTuple

from pcdet.errors import first_few


class Finding(NamedTuple):
    """Something that the user should know about their data or config. `pcdet check --json` writes these fields.

    Attributes:
        kind: A stable name for scripts, such as `voxel_cap`.
        serious: Whether it is a problem, which would cost accuracy. Otherwise it is a note.
        text: What was found.
        fix: What to change. Every problem has one.
        frames: The frames concerned, the worst first where they can be ranked.
    """

    kind: str
    serious: bool
    text: str
    fix: str = ""
    frames: Sequence[str] = ()

    def __str__(self) -> str:
        message = self.text
        if self.frames:
            message += f" (in {first_few(self.frames)})"
        if self.fix:
            message += f"\n  fix: {self.fix}"
        return message
