"""JSON and XML files, within limits."""

import gc
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder
from xml.parsers import expat

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from pcdet.config.text import read_text
from pcdet.errors import DataError

MAX_BYTES = 256 << 20
MAX_DEPTH = 64

_JSON_CONTAINERS = frozenset([dict, list])
_REPAIR = "correct or restore it"


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector, which would take most of the time while millions of containers are made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_json(path: Path, max_bytes: int = MAX_BYTES, each_object: Callable[[Any], Any] | None = None) -> Any:
    """Read a JSON file.

    Args:
        path: The file.
        max_bytes: The size past which it is refused.
        each_object: Is given each object as it is parsed, and returns what takes its place, so that a large table
            need not be held whole.

    Raises:
        DataError: If the file is unreadable, malformed, too large or too deeply nested.
    """
    text = read_text(path, DataError, max_bytes)
    with uncollected():
        try:
            content = json.loads(text, object_hook=each_object)
        except RecursionError:
            raise _too_deep(path) from None
        except json.JSONDecodeError as error:
            raise DataError(f"not valid JSON: {error.msg}", path=path, line=error.lineno, fix=_REPAIR) from None
        except ValueError as error:  # an integer with thousands of digits
            raise DataError(f"not valid JSON: {error!s:.50}", path=path, fix=_REPAIR) from None
        # Where `json` itself gives up depends on the version of Python, and on the depth of the caller's stack.
        if _nests_deeper(content, MAX_DEPTH):
            raise _too_deep(path)
    return content


def _nests_deeper(value: Any, levels: int) -> bool:
    """Whether `value` has more than so many levels of lists and dicts."""
    if type(value) not in _JSON_CONTAINERS:
        return False
    if levels == 0:
        return True
    children = value
    if isinstance(value, dict):
        children = value.values()
    for child in children:  # noqa: SIM110  (`any` would cost a generator for each row of a table)
        if type(child) in _JSON_CONTAINERS and _nests_deeper(child, levels - 1):
            return True
    return False


def read_xml(path: Path) -> Element:
    """Read an XML file, and return its root. The tags are without their namespaces.

    Raises:
        DataError: If the file is unreadable, malformed, too large or too deeply nested. Entities are refused too: they
            could expand without bound, or name other files.
    """
    text = read_text(path, DataError, MAX_BYTES)
    parser = DefusedXMLParser(target=_ShallowTreeBuilder(path))
    try:
        parser.feed(text.lstrip())
        return parser.close()
    except DefusedXmlException:
        line = parser.parser.CurrentLineNumber
        raise DataError("the file declares an entity", path=path, line=line, fix="remove that") from None
    except ParseError as error:
        line, _ = error.position
        raise DataError(f"not valid XML: {expat.ErrorString(error.code)}", path=path, line=line, fix=_REPAIR) from None


class _ShallowTreeBuilder(TreeBuilder):
    """Stops at `MAX_DEPTH`, since defusedxml has no limit on nesting."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._depth = 0

    def start(self, tag: Any, attributes: dict[Any, Any], /) -> Element:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _too_deep(self._path)
        return super().start(_without_namespace(tag), attributes)

    def end(self, tag: str, /) -> Element:
        self._depth -= 1
        return super().end(_without_namespace(tag))


def _without_namespace(tag: str) -> str:
    """ElementTree spells a tag as `{namespace}name`."""
    return tag.rpartition("}")[2]


def _too_deep(path: Path) -> DataError:
    return DataError(f"nested more than {MAX_DEPTH} deep", path=path, fix="check that this is the file you meant")


@contextmanager
def expecting(what: str, path: Path, fix: str = "correct it, or export it again") -> Iterator[None]:
    """Within the block, a missing key or a wrong type becomes a `DataError` about the file.

    So the code that picks a document apart can assume that it is well formed.

    Args:
        what: What the file should be, such as "a PCD header".
        path: The file.
        fix: What the user can do if it is not.
    """
    try:
        yield
    except KeyError as error:
        raise DataError(f"this is not {what}: {error!s:.80} is missing", path=path, fix=fix) from error
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise DataError(f"this is not {what}: {error!s:.200}", path=path, fix=fix) from error
