"""`--set KEY VALUE`: changes one value of a loaded config."""

import re
from collections.abc import Iterator
from typing import Any

from pcdet.config.yaml_format import parse_yaml
from pcdet.errors import ConfigError

_BRACKETED = re.compile(r"\[([^\]]*)\]")
_POSITION = re.compile(r"-?[0-9]{1,9}")
_QUOTED = re.compile(r"'.*'|\".*\"")


def apply_override(config: dict[str, Any], key: str, text: str) -> str:
    """Set one value in place. A key that the config lacks is added, with the blocks above it.

    Args:
        config: Nested dicts and lists.
        key: A dotted path. A list's item is addressed by its position, as in `A.2.C` or `A[2].C`, or by its `NAME`.
        text: The value, as it is typed on the command line.

    Returns:
        The path as `parse_settings` spells it: dotted, with the items of lists as positions.

    Raises:
        ConfigError: If the path leads nowhere, or the text cannot stand for the value there.
    """
    parts = _BRACKETED.sub(r".\1", key).split(".")
    try:
        return _set_value(config, parts, text)
    except ConfigError as error:
        raise ConfigError(f"--set {key}: {error.problem}", fix=error.fix) from error


def dotted_paths(node: object, prefix: str = "") -> Iterator[str]:
    """The path of every key and item in nested dicts and lists, as `apply_override` spells them."""
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return
    for key, value in node.items():
        yield f"{prefix}{key}"
        yield from dotted_paths(value, f"{prefix}{key}.")


def _set_value(config: dict[str, Any], parts: list[str], text: str) -> str:
    node: Any = config
    walked: list[str] = []
    for part in parts[:-1]:
        index = _index_in(node, part, ".".join(walked))
        if isinstance(node, dict):
            node.setdefault(index, {})
        node = node[index]
        walked.append(str(index))

    index = _index_in(node, parts[-1], ".".join(walked))
    if isinstance(node, dict):
        node[index] = _parse_value(text, node.get(index))
    else:
        node[index] = _parse_value(text, node[index])
    return ".".join([*walked, str(index)])


def _index_in(node: object, part: str, where: str) -> str | int:
    """The dict key or list position that `part` stands for in `node`, which is at the path `where`."""
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise ConfigError(f"{where} is the single value {node!r}", fix=f"set {where} itself")

    names = [_item_name(item) for item in node]
    if part in names:
        return names.index(part)
    if _POSITION.fullmatch(part) and -len(node) <= int(part) < len(node):
        return int(part) % len(node)

    choices = [f"a position from 0 to {len(node) - 1}"]
    choices += [str(name) for name in names if name]
    raise ConfigError(f"the list {where} has no item {part}", fix=f"use {', '.join(choices)}")


def _item_name(item: object) -> object:
    """Steps have a `NAME`, and anchors a `class_name`."""
    if not isinstance(item, dict):
        return None
    return item.get("NAME", item.get("class_name"))


def _parse_value(text: str, current: object) -> Any:
    """Read `text` as YAML, and also in the short forms that the value it replaces allows."""
    if isinstance(current, str):
        return _without_quotes(text)
    if text in ("null", "None"):
        return None
    if isinstance(current, list):
        return _parse_list(text)
    if isinstance(current, dict) and not text.startswith("{"):
        return current | _parse_pairs(text, current)
    return parse_yaml(text)


def _without_quotes(text: str) -> str:
    if _QUOTED.fullmatch(text):
        return text[1:-1]
    return text


def _parse_list(text: str) -> Any:
    """Read `1,2`, `[1, 2]` or `(1, 2)`."""
    ends = text[:1] + text[-1:]
    if ends in ("[]", "()"):
        text = text[1:-1]
    return parse_yaml(f"[{text}]")


def _parse_pairs(text: str, block: dict[str, Any]) -> dict[str, Any]:
    """Read OpenPCDet's `key:value,key:value`, which changes some keys of a block."""
    pairs = text.split(",")
    if not all(":" in pair for pair in pairs):
        raise ConfigError("this is a block of settings", fix="set one key inside it, or give key:value")

    changes = {}
    for pair in pairs:
        key, _, value = pair.partition(":")
        key = key.strip()
        changes[key] = _parse_value(value.strip(), block.get(key))
    return changes
