"""The reference of config keys, from the settings classes and the docstrings of their fields."""

import ast
import inspect
import itertools
import json
import textwrap
import types
import typing
from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic.fields import FieldInfo

from harness import surface
from pcdet.config import Settings

_INTRODUCTION = """\
# Config keys

`make reference` generates this page from the code. [Configs](../configs.md) explains how files are loaded and how
`--set` works. Units are metres and radians, with z up. A key with no default is required wherever its block is given.
"""
_TYPE_NAMES = {bool: "true or false", int: "integer", float: "number", str: "text"}


def page() -> str:
    """The whole page, as Markdown."""
    parts = [_INTRODUCTION]
    for title, settings in surface.fixed_blocks().items():
        parts += [f"## {title[0].upper()}{title[1:]}\n", _table(settings)]
    for place, classes in surface.registries().items():
        parts.append(f"## {place}\n")
        for name, kind in sorted(classes.items()):
            summary = (inspect.getdoc(kind) or "").split("\n\n")[0]
            parts += [f"### {name}\n", f"{summary}\n", _table(getattr(kind, "Settings", Settings))]
    return "\n".join(parts)


def describe_field(settings: type[Settings], name: str) -> str:
    """The docstring below a field, here or in the nearest base class that has one. Empty if there is none."""
    for base in settings.__mro__:
        if issubclass(base, Settings) and name in _field_docstrings(base):
            return _field_docstrings(base)[name]
    return ""


@cache
def _field_docstrings(settings: type[Settings]) -> dict[str, str]:
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(settings))).body
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings


def _table(settings: type[Settings]) -> str:
    rows = list(_rows(settings))
    if not rows:
        return "It has no keys.\n"
    lines = ["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows]
    if ignored := _inert_keys(settings):
        lines += ["", f"These keys of OpenPCDet's files are accepted, and change nothing: {', '.join(ignored)}."]
    return "\n".join(lines) + "\n"


def _rows(settings: type[Settings]) -> Iterator[str]:
    for path, kind, name in surface.settings_fields(settings):
        field = kind.model_fields[name]
        cells = [f"`{path}`", _spell_type(field.annotation), _spell_default(field), describe_field(kind, name)]
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _inert_keys(settings: type[Settings]) -> list[str]:
    blocks = {"": settings}
    for path, kind, name in surface.settings_fields(settings):
        for nested in surface.nested_settings(kind.model_fields[name].annotation):
            blocks[f"{path}."] = nested
    return [f"`{path}{key}`" for path, kind in blocks.items() for key in typing.cast(tuple[str, ...], kind.inert_keys)]


def _spell_default(field: FieldInfo) -> str:
    if field.is_required():
        return ""
    default = field.get_default(call_default_factory=True)
    if isinstance(default, Settings):
        return _spell_value(default.model_dump(by_alias=True, exclude_unset=True))
    return _spell_value(default)


def _spell_value(value: Any) -> str:
    """As one would write it in YAML."""
    spelt = json.dumps(value, default=lambda settings: settings.model_dump(by_alias=True, exclude_unset=True))
    return "`" + spelt.replace('"', "") + "`" if value != "" else '`""`'


def _spell_type(annotation: Any) -> str:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is typing.Annotated:
        return _spell_type(arguments[0])
    if origin is typing.Literal:
        return " or ".join(map(_spell_value, arguments))
    if origin in (typing.Union, types.UnionType):
        choices = [_spell_type(argument) for argument in arguments if argument is not types.NoneType]
        return " or ".join(dict.fromkeys(choices))
    if origin is tuple and arguments[-1] is not Ellipsis:
        return f"list of {len(arguments)}"
    if origin in (tuple, list):
        return "list"
    return _TYPE_NAMES.get(annotation, "block")
