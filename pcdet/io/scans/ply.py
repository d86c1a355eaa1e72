"""The vertices of a PLY file, which is a header and then one table for each kind of element that it declares."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.io.documents import expecting
from pcdet.io.scans.cloud import Cloud
from pcdet.io.scans.reading import bytes_left, check_claim, read_header, read_records, read_text_table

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


class _Element(NamedTuple):
    """One table of the file."""

    row_count: int
    properties: list[list[str]]  # the words after each `property`: a type, and a name

    def dtype(self, byte_order: str) -> np.dtype:
        """The type of a row."""
        if any(words[0] == "list" for words in self.properties):
            raise ValueError("a list comes before the vertices' end, and those are not supported")
        return np.dtype([(name, byte_order + _TYPE_CODES[kind]) for kind, name in self.properties])


def read_ply(path: Path) -> Cloud:
    """Read the vertices, as text or in either byte order. Faces and other elements are passed over."""
    with path.open("rb") as file:
        header = read_header(file, path, is_last=lambda words: words == ["end_header"])
        with expecting("a PLY header", path):
            [storage] = [words[1] for words in header if words[:1] == ["format"]]
            *earlier_elements, vertices = _elements_up_to_vertices(header)
            byte_order = _BYTE_ORDERS[storage]
            dtype = vertices.dtype(byte_order)
            if storage == "ascii":
                skipped = sum(element.row_count for element in earlier_elements)  # lines
            else:
                skipped = sum(element.row_count * element.dtype(byte_order).itemsize for element in earlier_elements)

        names = dtype.names or ()
        if storage == "ascii":
            table = read_text_table(file, path, len(header), vertices.row_count, len(names), skipped)
            return Cloud.from_fields(dict(zip(names, table.T, strict=True)), path)

        check_claim(path, skipped, bytes_left(file, path), "bytes")
        file.seek(file.tell() + skipped)
        records = read_records(file, path, dtype, vertices.row_count)
        return Cloud.from_fields({name: records[name] for name in names}, path)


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
                latest.properties.append(type_and_name)

    if not elements["vertex"].properties or any(element.row_count < 0 for element in elements.values()):
        raise ValueError("the vertices have no properties, or a count is negative")
    return list(elements.values())
