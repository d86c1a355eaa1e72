"""The vertices of a PLY file, which is a header and then one table for each kind of element that it declares."""

import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from pcdet.errors import DataError
from pcdet.io.documents import expecting
from pcdet.io.points import check_point_count
from pcdet.io.rows import split_rows
from pcdet.io.scans.reading import (
    TextLines,
    bytes_left,
    check_claim,
    parse_table,
    read_header,
    read_point_lines,
    read_records,
)
from pcdet.structures.geometry import Array

_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPE_CODES = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
    "double": "f8",
}
# Many tools write names such as `float32` instead.
_TYPE_CODES |= {np.dtype(code).name: code for code in (*_TYPE_CODES.values(), "i8", "u8")}
_INTEGER_FORMATS = {
    "i1": "b",
    "u1": "B",
    "i2": "h",
    "u2": "H",
    "i4": "i",
    "u4": "I",
    "i8": "q",
    "u8": "Q",
}  # of `struct`


class _Property(NamedTuple):
    """One value of a row, or a list of them.

    Attributes:
        name: As the header has it.
        code: numpy's, for the value or for each of the list's.
        length_code: That of the number which precedes a list. It is empty for a single value.
    """

    name: str
    code: str
    length_code: str = ""


class _Element(NamedTuple):
    """One table of the file."""

    row_count: int
    properties: list[_Property]

    @property
    def has_lists(self) -> bool:
        return any(item.length_code for item in self.properties)

    def dtype(self, byte_order: str) -> np.dtype:
        """The type of a row without its lists."""
        return np.dtype([(item.name, byte_order + item.code) for item in self.properties if not item.length_code])


def read_ply(path: Path) -> dict[str, Array]:
    """Read the vertices, as text or in either byte order. Their lists, faces and other elements are passed over."""
    with path.open("rb") as file:
        header = read_header(file, path, is_last=lambda words: words == ["end_header"])
        with expecting("a PLY header", path):
            [storage] = [words[1] for words in header if words[:1] == ["format"]]
            elements = _elements_up_to_vertices(header)
            byte_order = _BYTE_ORDERS[storage]
            *_, vertex_type = [element.dtype(byte_order) for element in elements]
        *earlier_elements, vertices = elements
        names = vertex_type.names or ()

        if storage == "ascii":
            skipped = sum(element.row_count for element in earlier_elements)
            lines = read_point_lines(file, path, len(header), vertices.row_count, skipped)
            if vertices.has_lists:
                lines = _without_text_lists(lines, vertices, path)
            return dict(zip(names, parse_table(lines, path, len(names)).T, strict=True))

        for element in earlier_elements:
            _read_binary(file, path, element, byte_order)
        records = _read_binary(file, path, vertices, byte_order)
        return {name: records[name] for name in names}


def _without_text_lists(lines: TextLines, element: _Element, path: Path) -> TextLines:
    """The same lines, with only the single values."""
    kept_lines = [""] * (lines.text.count("\n") + 1)
    for row in split_rows(lines.text, path, lines.first_line):
        kept = []
        position = 0
        for item in element.properties:
            if position >= len(row.fields) or (item.length_code and not row.fields[position].isdecimal()):
                raise row.error(f"the line has no valid {item.name:.40}", "export the file again")
            if item.length_code:
                position += int(row.fields[position][:20])
            else:
                kept.append(row.fields[position])
            position += 1
        if position != len(row.fields):
            raise row.error(f"the line has {len(row.fields)} values, not {position}", "export the file again")
        kept_lines[row.line - lines.first_line] = " ".join(kept)
    return lines._replace(text="\n".join(kept_lines))


def _read_binary(file: BinaryIO, path: Path, element: _Element, byte_order: str) -> Array:
    """An element's records, without their lists. The file is left at the next element."""
    dtype = element.dtype(byte_order)
    if not element.row_count or not element.properties:
        return np.zeros(0, dtype)
    if not element.has_lists:
        return read_records(file, path, dtype, element.row_count)

    # Each row may have another size, so they are walked through one by one.
    check_point_count(path, element.row_count)
    check_claim(path, element.row_count * len(element.properties), bytes_left(file, path), "bytes")
    start = file.tell()
    data = file.read()
    steps = [(np.dtype(item.code).itemsize, _length_format(item, byte_order)) for item in element.properties]
    singles = bytearray()
    offset = 0
    for _ in range(element.row_count):
        for size, length_format in steps:
            if length_format is None:
                singles += data[offset : offset + size]
                offset += size
            else:
                check_claim(path, offset + length_format.size, len(data), "bytes")
                [length] = length_format.unpack_from(data, offset)
                if length < 0:
                    raise DataError("a list has a negative length", path=path, fix="copy or export it again")
                offset += length_format.size + length * size
    check_claim(path, offset, len(data), "bytes")
    file.seek(start + offset)
    if not dtype.itemsize:
        return np.zeros(0, dtype)
    return np.frombuffer(singles, dtype)


def _length_format(item: _Property, byte_order: str) -> struct.Struct | None:
    if not item.length_code:
        return None
    return struct.Struct(byte_order + _INTEGER_FORMATS[item.length_code])


def _elements_up_to_vertices(header: list[list[str]]) -> list[_Element]:
    """The elements that the header declares, in order. The vertices are the last of them."""
    elements: dict[str, _Element] = {}
    for words in header:
        match words:
            case ["element", *_] if "vertex" in elements:
                break
            case ["element", *name_and_count]:
                elements[name_and_count[0]] = _Element(int(name_and_count[1]), [])
            case ["property", *type_and_name]:
                latest = list(elements.values())[-1]
                latest.properties.append(_parse_property(type_and_name))

    if all(item.length_code for item in elements["vertex"].properties) or any(
        element.row_count < 0 for element in elements.values()
    ):
        raise ValueError("the vertices have no properties, or a count is negative")
    return list(elements.values())


def _parse_property(words: list[str]) -> _Property:
    if words[0] != "list":
        kind, name = words
        return _Property(name, _TYPE_CODES[kind])
    _, length_kind, kind, name = words
    if _TYPE_CODES[length_kind] not in _INTEGER_FORMATS:
        raise ValueError("the length of a list must be an integer")
    return _Property(name, _TYPE_CODES[kind], _TYPE_CODES[length_kind])
