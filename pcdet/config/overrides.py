"""`--set KEY VALUE`: changes one value of a loaded config."""

import re
from typing import Any

from pcdet.config.yaml_format import parse_yaml
from pcdet.errors import ConfigError


def key_parts(key: str) -> list[str]:
    """`A.B[2].C` and `A.B.2.C` both give A, B, 2, C."""
    return re.sub(r"\[([^\]]*)\]", r".\1", key).split(".")


def apply_override(config: dict[str, Any], key: str, text: str) -> str:
    """Set `key` in place, and return it as validation spells it: dotted, with list positions as numbers.

    A list item is addressed by its position or by its NAME. A key that the file lacks is added.
    """
    node: Any = config
    walked: list[str] = []
    *parents, last = key_parts(key)
    try:
        for part in parents:
            slot = _slot(node, part, walked)
            node = node.setdefault(slot, {}) if isinstance(node, dict) else node[slot]
            walked.append(str(slot))
        slot = _slot(node, last, walked)
        node[slot] = _value(text, node.get(slot) if isinstance(node, dict) else node[slot])
    except ConfigError as error:
        raise ConfigError(f"--set {key}: {error.problem}", fix=error.fix) from error
    return ".".join([*walked, str(slot)])


def _slot(node: Any, part: str, walked: list[str]) -> str | int:
    if isinstance(node, dict):
        return part
    where = ".".join(walked)
    if not isinstance(node, list):
        raise ConfigError(f"{where} is the single value {node!r}", fix=f"set {where} itself")
    names = [item.get("NAME", item.get("class_name")) if isinstance(item, dict) else None for item in node]
    if part in names:
        return names.index(part)
    if re.fullmatch(r"-?[0-9]{1,9}", part) and -len(node) <= int(part) < len(node):
        return int(part) % len(node)
    choices = ", ".join([f"a position from 0 to {len(node) - 1}", *(str(name) for name in names if name)])
    raise ConfigError(f"the list {where} has no item {part}", fix=f"use {choices}")


def _value(text: str, current: Any) -> Any:
    """Read `text` as YAML, and also in the short forms that the value it replaces allows."""
    if text in ("null", "None") and not isinstance(current, str):
        return None
    if isinstance(current, str):
        return text[1:-1] if re.fullmatch(r"'.*'|\".*\"", text) else text
    if isinstance(current, list):
        bare = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
        return parse_yaml(f"[{bare}]")
    if isinstance(current, dict) and not text.startswith("{"):
        pairs = [pair.partition(":") for pair in text.split(",")]
        if not all(colon for _, colon, _ in pairs):
            raise ConfigError("this is a block of settings", fix="set one key inside it, or give key:value")
        return current | {key.strip(): _value(item.strip(), current.get(key.strip())) for key, _, item in pairs}
    return parse_yaml(text)
