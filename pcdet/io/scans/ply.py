"""The vertices of a PLY file."""

from pathlib import Path

import numpy as np

from pcdet.io.documents import expecting
from pcdet.io.scans.cloud import Cloud, bytes_left, check_claim, header_lines, read_records, read_text_table

_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_NAMES = ("char", "uchar", "short", "ushort", "int", "uint", "float", "double")
_CODES = dict(zip(_NAMES, ("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), strict=True))
_CODES |= {np.dtype(code).name: code for code in (*_CODES.values(), "i8", "u8")}


def read_ply(path: Path) -> Cloud:
    with path.open("rb") as file:
        header = []
        for words in header_lines(file, path):
            header.append(words)
            if words == ["end_header"]:
                break
        with expecting("a PLY header", path):
            [encoding] = [words[1] for words in header if words[:1] == ["format"]]
            *earlier, (count, properties) = _elements_up_to_vertices(header)
            order, dtype = _BYTE_ORDERS[encoding], _dtype(properties, _BYTE_ORDERS[encoding])
            skipped = sum(rows * (_dtype(own, order).itemsize if order else 1) for rows, own in earlier)
        names = dtype.names or ()
        if not order:
            table = read_text_table(file, path, len(header), count, len(names), skipped)
            return Cloud.from_fields(dict(zip(names, table.T, strict=True)), path)
        check_claim(path, skipped, bytes_left(file, path), "bytes")
        file.seek(skipped, 1)
        records = read_records(file, path, dtype, count)
    return Cloud.from_fields({name: records[name] for name in names}, path)


def _elements_up_to_vertices(header: list[list[str]]) -> list[tuple[int, list[list[str]]]]:
    """Each one's rows and properties."""
    elements: dict[str, tuple[int, list[list[str]]]] = {}
    for keyword, *rest in filter(None, header):
        if keyword == "element" and "vertex" in elements:
            break
        if keyword == "element":
            elements[rest[0]] = (int(rest[1]), [])
        elif keyword == "property":
            list(elements.values())[-1][1].append(rest)
    if not elements["vertex"][1] or any(rows < 0 for rows, _ in elements.values()):
        raise ValueError("the vertices have no properties, or a count is negative")
    return list(elements.values())


def _dtype(properties: list[list[str]], order: str) -> np.dtype:
    if any(kind == "list" for kind, *_ in properties):
        raise ValueError("a list comes before the vertices' end, and those are not supported")
    return np.dtype([(name, order + _CODES[kind]) for kind, name in properties])
