"""LAS and LAZ, through laspy."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.errors import DataError, import_extra
from pcdet.io.points import check_point_count
from pcdet.io.scans.cloud import Cloud, check_claim

_CHUNK_BYTES = 32 << 20  # so that a header's claim alone allocates little
_RECORD_HEADER = 54  # bytes


def read_las(path: Path) -> Cloud:
    laspy = import_extra("laspy", "las", f"reading {path}")
    if path.suffix.lower() == ".laz":
        import_extra("lazrs", "las", f"reading {path}")
    with path.open("rb") as file:
        if len(start := file.read(104)) == 104 and start.startswith(b"LASF"):
            offset, records = struct.unpack_from("<II", start, 96)
            check_claim(path, max(offset, records * _RECORD_HEADER), path.stat().st_size, "bytes")
    try:
        with laspy.open(path, read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs) as reader:
            return _read(reader, path)
    except (DataError, OSError, KeyboardInterrupt):
        raise
    except BaseException as error:  # the decompressor's panics are not Exceptions
        problem = f"the file is damaged, or not LAS ({error!s:.80})"
        raise DataError(problem, path=path, fix="copy or export it again") from error


def _read(reader: Any, path: Path) -> Cloud:
    header = reader.header
    check_point_count(path, header.point_count)
    if not header.are_points_compressed:
        present = path.stat().st_size - header.offset_to_point_data
        check_claim(path, header.point_count * header.point_format.size, present, "bytes of points")
    extra = [own.name for own in header.point_format.extra_dimensions if own.num_elements == 1]
    parts = {name: [np.zeros(0)] for name in ("x", "y", "z", "intensity", *extra)}
    for chunk in reader.chunk_iterator(_CHUNK_BYTES // header.point_format.size):
        for name, own in parts.items():
            own.append(np.array(chunk[name]))
    return Cloud.from_fields({name: np.concatenate(own) for name, own in reversed(parts.items())}, path)
