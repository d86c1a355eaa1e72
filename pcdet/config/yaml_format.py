"""YAML with the scalar rules of version 1.2: `1e-3` is a number, and `no`, `007` and `1:15` stay text."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from pcdet.config.text import read_text
from pcdet.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # with aliases expanded
MAX_DEPTH = 32

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,30})",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either YAML version would not read as text."""


for _tag, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if text.isprintable() else '"')


_Dumper.add_representer(str, _represent_text)


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path, ConfigError, MAX_BYTES), path)


def parse_yaml(text: str, path: Path | None = None) -> Any:
    """Plain values only: no tag can name a Python object."""
    try:
        loader = _Loader(_tidied(text))
        root = loader.get_single_node()
        if root is None:
            return None
        _check_nodes(root, path)
        return loader.construct_document(root)
    except RecursionError as error:
        raise ConfigError(f"nested more than {MAX_DEPTH} deep", path=path, fix="flatten it") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        tab = "'\\t'" in str(error.problem)
        fix = "use spaces, not tabs" if tab else "check the indentation, brackets and quotes up to this line"
        raise ConfigError(f"not valid YAML: {error.problem}", path=path, line=line, fix=fix) from error
    except (yaml.YAMLError, ValueError) as error:
        problem = f"not valid YAML: {str(error).splitlines()[0]}"
        raise ConfigError(problem, path=path, fix="remove that character or value") from error


def _tidied(text: str) -> str:
    """Editors leave tabs at the ends of lines, and web pages no-break spaces in the indentation and after keys."""
    text = re.sub(r"(?m)\t[ \t]{0,200}$", "", text)
    return re.sub(r"(?m)^[- \xa0]*(\w+:\xa0+)?", lambda start: start[0].replace("\xa0", " "), text)


def _check_nodes(root: yaml.Node, path: Path | None) -> None:
    """Refuse repeated keys, of which YAML would keep the last in silence, and input past the limits."""
    pending, seen = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        seen += 1
        if seen > MAX_VALUES or depth > MAX_DEPTH:
            problem = f"more than {MAX_VALUES:,} values, or nested more than {MAX_DEPTH} deep"
            raise ConfigError(problem, path=path, fix="look for an alias that repeats or contains itself")
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, child in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise ConfigError("a key must be a plain word", path=path, line=line, fix="quote it")
                if key.value in lines:
                    problem = f"{key.value} is already set on line {lines[key.value]}"
                    raise ConfigError(problem, path=path, line=line, fix="remove one of the two")
                lines[key.value] = line
                if key.value != "<<":
                    key.tag = "tag:yaml.org,2002:str"
                pending.append((child, depth + 1))


def plain(value: Any) -> Any:
    """A copy made of built-in types, fit for YAML and for checkpoints."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def format_yaml(config: Mapping[str, Any]) -> str:
    return yaml.dump(plain(config), Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True)


def format_value(value: Any) -> str:
    """On one line, quoted where it needs to be."""
    options: dict[str, Any] = {"default_flow_style": True, "allow_unicode": True, "width": 1 << 30, "sort_keys": False}
    return yaml.dump([plain(value)], Dumper=_Dumper, **options).strip()[1:-1]
