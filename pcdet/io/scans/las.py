"""LAS and LAZ, the formats of surveying, through laspy."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.errors import DataError, import_extra
from pcdet.io.points import check_point_count
from pcdet.io.scans.reading import check_claim
from pcdet.structures.geometry import Array

_CHUNK_BYTES = 32 << 20  # so that a header's claim alone allocates little
_SIGNATURE = b"LASF"
# From byte 96, the header gives where the points begin, and how many variable-length records come before them.
_LAYOUT = struct.Struct("<96xII")
_RECORD_HEADER_BYTES = 54


def read_las(path: Path) -> dict[str, Array]:
    """Read the coordinates as float64, the intensity, and the extra dimensions that have one value for each point."""
    laspy = import_extra("laspy", "las", f"reading {path}")
    if path.suffix.lower() == ".laz":
        import_extra("lazrs", "las", f"reading {path}")
    _check_layout(path)
    try:
        with laspy.open(path, read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs) as reader:
            return _read_points(reader, path)
    except (DataError, OSError, KeyboardInterrupt):
        raise
    except BaseException as error:  # the decompressor's panics are not Exceptions
        problem = f"the file is damaged, or not LAS ({error!s:.80})"
        raise DataError(problem, path=path, fix="copy or export it again") from error


def _check_layout(path: Path) -> None:
    """Check the two numbers that laspy acts on as it opens a file."""
    with path.open("rb") as file:
        start = file.read(_LAYOUT.size)
    if len(start) == _LAYOUT.size and start.startswith(_SIGNATURE):
        offset_of_points, record_count = _LAYOUT.unpack(start)
        claimed = max(offset_of_points, record_count * _RECORD_HEADER_BYTES)
        check_claim(path, claimed, path.stat().st_size, "bytes")


def _read_points(reader: Any, path: Path) -> dict[str, Array]:
    header = reader.header
    point_bytes = header.point_format.size
    check_point_count(path, header.point_count)
    if not header.are_points_compressed:
        present = path.stat().st_size - header.offset_to_point_data
        check_claim(path, header.point_count * point_bytes, present, "bytes of points")

    extra_names = [extra.name for extra in header.point_format.extra_dimensions if extra.num_elements == 1]
    chunks_of_field = {name: [np.zeros(0)] for name in ("x", "y", "z", "intensity", *extra_names)}
    for points in reader.chunk_iterator(_CHUNK_BYTES // point_bytes):
        is_kept = np.array(points["withheld"]) == 0  # the standard counts a withheld point as deleted
        for name, chunks in chunks_of_field.items():
            chunks.append(np.array(points[name])[is_kept])

    # An extra dimension whose name differs from a standard one's only in letter case is left out.
    fields: dict[str, Array] = {}
    for name, chunks in chunks_of_field.items():
        fields.setdefault(name.lower(), np.concatenate(chunks))
    return fields
