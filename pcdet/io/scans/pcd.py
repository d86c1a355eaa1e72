"""PCD, the Point Cloud Library's format: ascii, binary and compressed; organised or not; with padding fields."""

import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import lzf
import numpy as np

from pcdet.errors import DataError
from pcdet.io.documents import expecting
from pcdet.io.points import check_point_count
from pcdet.io.scans.cloud import MAX_COLUMNS
from pcdet.io.scans.reading import bytes_left, check_claim, parse_table, read_header, read_point_lines, read_records
from pcdet.structures.geometry import Array

_Header = dict[str, list[str]]  # each line's words, under its keyword

_STORAGE_KINDS = ("ascii", "binary", "binary_compressed")
_KINDS = {"F": "f", "I": "i", "U": "u", "B": "u"}  # numpy's for each TYPE; B is PCL's bool
_PADDING = "_"  # the name of a field that only aligns the next
_COMPRESSED_SIZES = struct.Struct("<II")  # the bytes of the data, compressed and not
_MAX_LZF_RATIO = 88  # the most that it can shrink data


class _Field(NamedTuple):
    """One of the header's FIELDS."""

    name: str
    dtype: np.dtype
    length: int  # values for each point; only the first is read

    @property
    def byte_count(self) -> int:
        return self.dtype.itemsize * self.length


def read_pcd(path: Path) -> dict[str, Array]:
    """Read a PCD file. The header's VIEWPOINT is not applied, as PCL does not apply it."""
    with path.open("rb") as file:
        lines = read_header(file, path, is_last=lambda words: words[0].upper() == "DATA")
        header = {words[0].upper(): words[1:] for words in lines if words}
        with expecting("a PCD header", path):
            fields = _parse_fields(header)
            storage = header["DATA"][0].lower()
            point_count = _parse_point_count(header)
            if point_count < 0 or storage not in _STORAGE_KINDS:
                raise ValueError(f"it has {point_count} points as {storage}")

        if storage == "ascii":
            columns = _read_ascii(file, path, fields, point_count, header_size=len(lines))
        elif storage == "binary":
            columns = _read_binary(file, path, fields, point_count)
        else:
            columns = _read_compressed(file, path, fields, point_count)

    return {field.name: column for field, column in zip(fields, columns, strict=True) if field.name != _PADDING}


def _parse_fields(header: _Header) -> list[_Field]:
    """The fields that have any values. A header may leave out their types, which are then one float32 each."""
    names = header.get("COLUMNS") or header["FIELDS"]
    kinds = header.get("TYPE", ["F"] * len(names))
    sizes = header.get("SIZE", ["4"] * len(names))
    counts = header.get("COUNT", ["1"] * len(names))
    if not len(names) == len(kinds) == len(sizes) == len(counts):
        raise ValueError("FIELDS, SIZE, TYPE and COUNT differ in length")

    lengths = [int(count) for count in counts]
    kinds_are_known = all(kind.upper() in _KINDS for kind in kinds)
    value_count = sum(abs(length) for length in lengths)
    if not kinds_are_known or not 0 < value_count <= MAX_COLUMNS:
        raise ValueError(f"each TYPE must be F, I, U or B, and a point has 1 to {MAX_COLUMNS} values")

    fields = []
    for name, kind, size, length in zip(names, kinds, sizes, lengths, strict=True):
        if length > 0:
            fields.append(_Field(name, np.dtype(f"<{_KINDS[kind.upper()]}{int(size)}"), length))
    return fields


def _parse_point_count(header: _Header) -> int:
    if "POINTS" in header:
        return int(header["POINTS"][0])
    return int(header["WIDTH"][0]) * int(header["HEIGHT"][0])


def _read_ascii(file: BinaryIO, path: Path, fields: list[_Field], point_count: int, header_size: int) -> list[Array]:
    """Each point is a line."""
    starts = np.cumsum([0, *(field.length for field in fields)])
    table = parse_table(read_point_lines(file, path, header_size, point_count), path, columns=starts[-1])
    return list(table.T[starts[:-1]])


def _read_binary(file: BinaryIO, path: Path, fields: list[_Field], point_count: int) -> list[Array]:
    """The data is stored point by point."""
    # The fields are numbered, since there may be several called `_`.
    dtype = np.dtype([(str(index), field.dtype, (field.length,)) for index, field in enumerate(fields)])
    records = read_records(file, path, dtype, point_count)
    return [records[str(index)][:, 0] for index in range(len(fields))]


def _read_compressed(file: BinaryIO, path: Path, fields: list[_Field], point_count: int) -> list[Array]:
    """The data is stored field by field, and compressed with LZF."""
    check_point_count(path, point_count)
    if point_count == 0:
        return [np.zeros(0, field.dtype) for field in fields]
    check_claim(path, _COMPRESSED_SIZES.size, bytes_left(file, path), "bytes")
    compressed_size, size = _COMPRESSED_SIZES.unpack(file.read(_COMPRESSED_SIZES.size))
    check_claim(path, compressed_size, bytes_left(file, path), "compressed bytes")

    # PCL leaves the padding out of the data, and other writers keep it.
    has_padding = size == point_count * sum(field.byte_count for field in fields)
    starts = [0]
    for field in fields:
        if field.name == _PADDING and not has_padding:
            starts.append(starts[-1])
        else:
            starts.append(starts[-1] + point_count * field.byte_count)

    data = None
    if size == starts[-1]:
        data = _decompress(file.read(compressed_size), size)
    if data is None or len(data) != size:
        raise DataError("the compressed data does not match the header", path=path, fix="copy or export it again")

    columns = []
    for index, field in enumerate(fields):
        values = np.frombuffer(data[starts[index] : starts[index + 1]], field.dtype)
        columns.append(values[:: field.length])
    return columns


def _decompress(compressed: bytes, size: int) -> bytes | None:
    """None if the data is damaged, or could not possibly grow to `size` bytes."""
    if size > _MAX_LZF_RATIO * len(compressed):
        return None
    try:
        return lzf.decompress(compressed, size)
    except ValueError:
        return None
