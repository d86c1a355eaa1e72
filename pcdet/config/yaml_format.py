"""Reads and writes the YAML of configs.

PyYAML follows YAML 1.1, in which `1e-3` is text, `no` is false and `1:15` is 75. Here scalars follow version 1.2
instead, with one rule of our own: `007` stays text, since it may be the name of a frame.
"""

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

_TAG_PREFIX = "tag:yaml.org,2002:"
_TEXT_TAG = f"{_TAG_PREFIX}str"
_MERGE_KEY = "<<"
# An unquoted scalar that matches none of these is text.
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,30})",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)",
    "merge": _MERGE_KEY,
}
_TRAILING_TABS = re.compile(r"(?m)\t[ \t]{0,200}$")
_INDENT_AND_KEY = re.compile(r"(?m)^[- \xa0]*(\w+:\xa0+)?")
_UNLIMITED_WIDTH = 1 << 30


class _Loader(yaml.SafeLoader):
    """Knows only our rules for scalars."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


class _Dumper(yaml.SafeDumper):
    """Knows PyYAML's rules and ours, and so quotes whatever either would not read as text."""


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    """Only double quotes can escape what is not printable."""
    if text.isprintable():
        return dumper.represent_scalar(_TEXT_TAG, text)
    return dumper.represent_scalar(_TEXT_TAG, text, style='"')


def _install_scalar_rules() -> None:
    for kind, pattern in _SCALAR_PATTERNS.items():
        whole_scalar = re.compile(f"({pattern})$")
        _Loader.add_implicit_resolver(_TAG_PREFIX + kind, whole_scalar, None)
        _Dumper.add_implicit_resolver(_TAG_PREFIX + kind, whole_scalar, None)
    _Dumper.add_representer(str, _represent_text)


_install_scalar_rules()


def read_yaml(path: Path) -> Any:
    """Read a file as `parse_yaml` reads text."""
    return parse_yaml(read_text(path, ConfigError, MAX_BYTES), path)


def parse_yaml(text: str, path: Path | None = None) -> Any:
    """Parse YAML into plain values. No tag can name a Python object.

    Args:
        text: One YAML document.
        path: The file that the text is from, for messages.

    Raises:
        ConfigError: If the text is malformed, repeats a key, or is past a limit.
    """
    try:
        loader = _Loader(_without_stray_blanks(text))
        root = loader.get_single_node()
        if root is None:
            return None
        _check_tree(root, path)
        return loader.construct_document(root)
    except RecursionError as error:
        raise ConfigError(f"nested more than {MAX_DEPTH} deep", path=path, fix="flatten it") from error
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, path) from error
    except (yaml.YAMLError, ValueError) as error:
        problem = f"not valid YAML: {str(error).splitlines()[0]}"
        raise ConfigError(problem, path=path, fix="remove that character or value") from error
    except (LookupError, AttributeError, TypeError) as error:  # PyYAML trusts a value to fit its tag, as in `!!bool x`
        raise ConfigError(
            "not valid YAML: a value does not fit its `!!` tag", path=path, fix="remove the tag"
        ) from error


def _syntax_error(error: yaml.MarkedYAMLError, path: Path | None) -> ConfigError:
    line = None
    if error.problem_mark:
        line = error.problem_mark.line + 1
    if "'\\t'" in str(error.problem):
        fix = "use spaces, not tabs"
    else:
        fix = "check the indentation, brackets and quotes up to this line"
    return ConfigError(f"not valid YAML: {error.problem}", path=path, line=line, fix=fix)


def _without_stray_blanks(text: str) -> str:
    """Editors leave tabs at the ends of lines, and web pages no-break spaces in the indentation and after keys."""
    text = _TRAILING_TABS.sub("", text)
    return _INDENT_AND_KEY.sub(lambda start: start[0].replace("\xa0", " "), text)


def _check_tree(root: yaml.Node, path: Path | None) -> None:
    """Check the limits and the keys before any value is built, and mark the keys as text."""
    pending = [(root, 0)]
    value_count = 0
    while pending:
        node, depth = pending.pop()
        value_count += 1
        if value_count > MAX_VALUES or depth > MAX_DEPTH:
            problem = f"more than {MAX_VALUES:,} values, or nested more than {MAX_DEPTH} deep"
            raise ConfigError(problem, path=path, fix="look for an alias that repeats or contains itself")

        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            _check_keys(node, path)
            _mark_keys_as_text(node)
            pending += [(child, depth + 1) for _, child in node.value]


def _check_keys(mapping: yaml.MappingNode, path: Path | None) -> None:
    """Refuse a repeated key, of which PyYAML would keep the last in silence."""
    line_of_key: dict[str, int] = {}
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError("a key must be a plain word", path=path, line=line, fix="quote it")
        if key.value in line_of_key:
            problem = f"{key.value} is already set on line {line_of_key[key.value]}"
            raise ConfigError(problem, path=path, line=line, fix="remove one of the two")
        line_of_key[key.value] = line


def _mark_keys_as_text(mapping: yaml.MappingNode) -> None:
    """A key such as `1` or `null` is a name."""
    for key, _ in mapping.value:
        if key.value != _MERGE_KEY:
            key.tag = _TEXT_TAG


def plain(value: Any) -> Any:
    """Copy a config, or a part of one, into built-in types, which are fit for YAML and for checkpoints."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return value


def format_yaml(config: Mapping[str, Any]) -> str:
    """Write a config as text that `parse_yaml` reads back the same, with the keys in their order."""
    return yaml.dump(plain(config), Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True)


def format_value(value: Any) -> str:
    """Write one value on one line, quoted where it needs to be."""
    as_list = yaml.dump(
        [plain(value)],
        Dumper=_Dumper,
        sort_keys=False,
        default_flow_style=True,
        allow_unicode=True,
        width=_UNLIMITED_WIDTH,
    )
    return as_list.strip()[1:-1]
