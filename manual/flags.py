"""The reference of commands and their flags, from the argument parsers."""

import argparse

from harness import surface

_INTRODUCTION = """\
# Flags

`make reference` generates this page from the code. [Commands](../commands.md) explains what the commands write, and
how a run resumes.
"""


def page() -> str:
    """The whole page, as Markdown."""
    parts = [_INTRODUCTION]
    for command, parser in surface.command_parsers().items():
        rows = [_row(action, parser) for action in parser._actions if _is_listed(action)]
        table = "\n".join(["| Argument | Meaning |", "|---|---|", *rows])
        parts += [f"## pcdet {command}\n", f"{parser.description}\n", f"{table}\n"]
    return "\n".join(parts)


def _is_listed(action: argparse.Action) -> bool:
    return action.dest != "help" and action.help != argparse.SUPPRESS


def _row(action: argparse.Action, parser: argparse.ArgumentParser) -> str:
    spellings = ", ".join(f"`{spelling}`" for spelling in action.option_strings or [action.dest])
    meaning = (action.help or "") % {**vars(action), "prog": parser.prog}
    if action.choices:
        meaning += " (" + ", ".join(f"`{choice}`" for choice in action.choices) + ")"
    return f"| {spellings} | " + meaning.replace("<", "&lt;").replace("|", "\\|") + " |"
