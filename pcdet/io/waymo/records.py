"""TFRecord files. A record is its length, a checksum of that, its content, and a checksum of the content."""

import struct
from collections.abc import Iterator
from pathlib import Path

from pcdet.errors import DataError

MAX_RECORD_BYTES = 1 << 30

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_CHECKSUM_OFFSET = 0xA282EAD8
_FIX = "download it again"


def read_records(path: Path) -> Iterator[bytes]:
    """Yield the content of each record, one at a time.

    Raises:
        DataError: If the file cannot be read, is cut off, or fails a checksum.
    """
    try:
        with path.open("rb") as file:
            while header := file.read(_HEADER.size):
                start = file.tell() - len(header)
                if len(header) < _HEADER.size:
                    raise DataError("the file is cut off", path=path, fix=_FIX)
                length, length_checksum = _HEADER.unpack(header)
                if checksum(header[:8]) != length_checksum or length > MAX_RECORD_BYTES:
                    raise DataError(f"there is no record at byte {start:,}", path=path, fix=_FIX)
                content = file.read(length)
                footer = file.read(_FOOTER.size)
                if len(footer) < _FOOTER.size:
                    raise DataError("the file is cut off", path=path, fix=_FIX)
                if (checksum(content),) != _FOOTER.unpack(footer):
                    raise DataError(f"the record at byte {start:,} is damaged", path=path, fix=_FIX)
                yield content
    except OSError as error:
        raise DataError(f"cannot read the file ({error.strerror})", path=path, fix="restore it") from error


def checksum(content: bytes) -> int:
    """CRC-32C, rotated right by 15 bits, plus a constant."""
    import google_crc32c

    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + _CHECKSUM_OFFSET) & 0xFFFFFFFF
