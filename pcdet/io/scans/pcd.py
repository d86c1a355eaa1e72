"""PCL's format: ascii, binary and compressed; organised or not; with padding fields."""

import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import lzf
import numpy as np

from pcdet.errors import DataError
from pcdet.io.documents import expecting
from pcdet.io.points import check_point_count
from pcdet.io.scans.cloud import (
    MAX_COLUMNS,
    Cloud,
    bytes_left,
    check_claim,
    header_lines,
    read_records,
    read_text_table,
)
from pcdet.structures.geometry import Array

_LZF_GAIN = 88  # the most that it can shrink data


class _Field(NamedTuple):
    name: str
    dtype: np.dtype
    count_: int  # values for each point; only the first is read


def read_pcd(path: Path) -> Cloud:
    """The header's VIEWPOINT is not applied, as PCL does not apply it."""
    with path.open("rb") as file:
        header, lines = dict[str, list[str]](), 0
        for lines, words in enumerate(header_lines(file, path), 1):  # noqa: B007
            header |= {words[0].upper(): words[1:]} if words else {}
            if "DATA" in header:
                break
        with expecting("a PCD header", path):
            fields, encoding = _fields(header), header["DATA"][0].lower()
            points = (
                int(header["POINTS"][0]) if "POINTS" in header else int(header["WIDTH"][0]) * int(header["HEIGHT"][0])
            )
            if points < 0 or encoding not in ("ascii", "binary", "binary_compressed"):
                raise ValueError(f"it has {points} points as {encoding}")
        if encoding == "ascii":
            starts = np.cumsum([0, *(field.count_ for field in fields)])
            columns = list(read_text_table(file, path, lines, points, starts[-1]).T[starts[:-1]])
        elif encoding == "binary":
            dtype = np.dtype([(str(number), own.dtype, (own.count_,)) for number, own in enumerate(fields)])
            records = read_records(file, path, dtype, points)
            columns = [records[str(number)][:, 0] for number in range(len(fields))]
        else:
            columns = _decompressed(file, path, fields, points)
    return Cloud.from_fields({own.name: c for own, c in zip(fields, columns, strict=True) if own.name != "_"}, path)


def _fields(header: dict[str, list[str]]) -> list[_Field]:
    names = header.get("COLUMNS") or header["FIELDS"]
    kinds, sizes, counts = (
        header.get(key, [usual] * len(names)) for key, usual in (("TYPE", "F"), ("SIZE", "4"), ("COUNT", "1"))
    )
    if not len(names) == len(kinds) == len(sizes) == len(counts):
        raise ValueError("FIELDS, SIZE, TYPE and COUNT differ in length")
    if not {kind.upper() for kind in kinds} <= set("FIU") or not 0 < sum(abs(int(n)) for n in counts) <= MAX_COLUMNS:
        raise ValueError(f"each TYPE must be F, I or U, and a point has 1 to {MAX_COLUMNS} values")
    rows = zip(names, kinds, sizes, map(int, counts), strict=True)
    return [_Field(name, np.dtype(f"<{kind.lower()}{int(size)}"), n) for name, kind, size, n in rows if n > 0]


def _decompressed(file: BinaryIO, path: Path, fields: list[_Field], points: int) -> list[Array]:
    """The data is stored field by field. PCL leaves the padding out of it."""
    check_point_count(path, points)
    if points == 0:
        return [np.zeros(0, field.dtype) for field in fields]
    check_claim(path, 8, bytes_left(file, path), "bytes")
    packed, size = struct.unpack("<II", file.read(8))
    check_claim(path, packed, bytes_left(file, path), "compressed bytes")
    widths = [field.dtype.itemsize * field.count_ for field in fields]
    if size != points * sum(widths):
        widths = [width * (field.name != "_") for width, field in zip(widths, fields, strict=True)]
    try:
        data = lzf.decompress(file.read(packed), size) if points * sum(widths) == size <= _LZF_GAIN * packed else None
    except ValueError:
        data = None
    if data is None or len(data) != size:
        raise DataError("the compressed data does not match the header", path=path, fix="copy or export it again")
    starts = np.cumsum([0, *widths]) * points
    return [
        np.frombuffer(data[start:end], field.dtype)[:: field.count_]
        for field, start, end in zip(fields, starts, starts[1:], strict=False)
    ]
