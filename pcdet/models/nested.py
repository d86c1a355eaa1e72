"""Walks the dicts, lists and tuples that a key of a batch may hold."""

import copy
from collections.abc import Callable, Mapping
from typing import Any


def map_entries(container: Any, function: Callable[[Any, Any], Any]) -> Any:
    """Apply `function(key, entry)` to each entry of a mapping, a list or a tuple, without changing the container.

    The key is the field's name in a named tuple, and None in other sequences. The result has the container's type,
    except that a mapping which is no dict becomes one. If no entry changes, it is the container itself.
    """
    if isinstance(container, Mapping):
        keys = list(container)
        entries = list(container.values())
    else:
        keys = list(getattr(container, "_fields", [None] * len(container)))
        entries = list(container)
    results = [function(key, entry) for key, entry in zip(keys, entries, strict=True)]
    if all(result is entry for result, entry in zip(results, entries, strict=True)):
        return container

    if isinstance(container, Mapping):
        return _mapping_like(container, keys, results)
    if is_named_tuple(container):
        return container._make(results)
    return type(container)(results)


def is_named_tuple(value: object) -> bool:
    """Whether `value` is a record, whose entries are fields and not rows."""
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _mapping_like(original: Mapping[Any, Any], keys: list[Any], entries: list[Any]) -> Mapping[Any, Any]:
    mapping = {}
    if isinstance(original, dict):
        mapping = copy.copy(original)  # keeps a subclass, such as EasyDict
    for key, entry in zip(keys, entries, strict=True):
        mapping[key] = entry
    return mapping
