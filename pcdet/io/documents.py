"""JSON and XML files, within limits."""

import gc
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

import numpy as np

from pcdet.config.text import read_text
from pcdet.errors import DataError

MAX_BYTES = 256 << 20
MAX_DEPTH = 64
_NESTING = np.zeros(256, np.int8)
_NESTING[list(b"[{")], _NESTING[list(b"]}")] = 1, -1
_PIECE = 1 << 20  # characters


@contextmanager
def uncollected() -> Iterator[None]:
    """While millions of containers are made, the garbage collector would take most of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def read_json(path: Path, max_bytes: int = MAX_BYTES, each_object: Callable[[Any], Any] | None = None) -> Any:
    """What `each_object` returns takes the object's place, so that a large table need not be held whole."""
    text = read_text(path, DataError, max_bytes)
    if _nests_too_deep(text):
        raise _too_deep(path)
    try:
        with uncollected():
            return json.loads(text, object_hook=each_object)
    except json.JSONDecodeError as error:
        raise DataError(
            f"not valid JSON: {error.msg}", path=path, line=error.lineno, fix="correct or restore it"
        ) from None
    except ValueError as error:  # an integer with thousands of digits
        raise DataError(f"not valid JSON: {error!s:.50}", path=path, fix="correct or restore it") from None


def _nests_too_deep(text: str) -> bool:
    """Counts brackets outside strings, a piece at a time."""
    depth, quotes, escaped = 0, 0, False
    for start in range(0, len(text), _PIECE):
        piece = (
            text[start + escaped : start + _PIECE].encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
        )
        escaped = piece.endswith(b"\\")
        marks = np.frombuffer(piece.translate(None, bytes(set(range(256)) - set(b'[]{}"'))), np.uint8)
        if len(marks):
            seen = quotes + np.cumsum(marks == ord('"'))
            depths = depth + np.cumsum(_NESTING[marks] * (seen % 2 == 0))
            if depths.max() > MAX_DEPTH:
                return True
            depth, quotes = depths[-1], seen[-1]
    return False


def read_xml(path: Path) -> ElementTree.Element:
    """Entities are refused: they could expand without bound, or name other files."""
    builder, parser, depth = ElementTree.TreeBuilder(), expat.ParserCreate(), 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        if (depth := depth + 1) > MAX_DEPTH:
            raise _too_deep(path)
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def refuse_entity(*_: object) -> None:
        raise DataError("the file declares an entity", path=path, line=parser.CurrentLineNumber, fix="remove that")

    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, builder.data
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(read_text(path, DataError, MAX_BYTES).lstrip(), True)
    except expat.ExpatError as error:
        problem = f"not valid XML: {expat.ErrorString(error.code)}"
        raise DataError(problem, path=path, line=error.lineno, fix="correct or restore it") from None
    return builder.close()


def _too_deep(path: Path) -> DataError:
    return DataError(f"nested more than {MAX_DEPTH} deep", path=path, fix="check that this is the file you meant")


@contextmanager
def expecting(what: str, path: Path, fix: str = "correct it, or export it again") -> Iterator[None]:
    """Picking a document apart in this block turns a missing key or a wrong type into an error about the file."""
    try:
        yield
    except KeyError as error:
        raise DataError(f"this is not {what}: {error!s:.80} is missing", path=path, fix=fix) from error
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise DataError(f"this is not {what}: {error!s:.200}", path=path, fix=fix) from error
