"""The one place where the bytes of a user's file become text."""

import re
from pathlib import Path

import charset_normalizer

from pcdet.errors import PcdetError

# UTF-16 counts only with a byte-order mark. Latin-1 fits any bytes, so a comment in GBK or Shift-JIS does no harm.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
# Latin-1 is Windows-1252 but for 32 control codes, which YAML refuses, and one of which ends a line.
_CONTROL_CODE = re.compile(r"[\x80-\x9f]")

_PIPE_BYTES = 1 << 20  # what is read of a pipe, which has no size
_CTRL_Z = "\x1a"  # with which DOS programs end a file


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252. It never fails: other encodings keep their ASCII, and garble the rest."""
    # With no chunk to judge, and no heed to an encoding that the text declares, the first encoding that fits wins.
    # Judging would take an odd-looking name in sound UTF-8 for Windows-1252, in one label file but not the next.
    matches = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    match = matches[0]
    if match.encoding == "latin_1":
        return _CONTROL_CODE.sub(_as_in_windows_1252, str(match))
    return str(match)


def _as_in_windows_1252(code: re.Match[str]) -> str:
    """So that a garbled class name is spelt alike in every file, whatever else each holds."""
    return code[0].encode("latin_1").decode("cp1252", errors="replace")


def read_text(path: Path, error: type[PcdetError], max_bytes: int) -> str:
    """Read a text file, however an editor saved it.

    Args:
        path: The file.
        error: The kind of error to raise if the file is unreadable, too large, or not text.
        max_bytes: The size past which the file is refused unread.

    Returns:
        The text, without a byte-order mark, and with a line feed for every kind of line end.
    """
    text = decode_text(_read_bytes(path, error, max_bytes))
    if "\0" in text:
        raise error("this is not a text file", path=path, fix="restore it, or save it as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removesuffix(_CTRL_Z)


def _read_bytes(path: Path, error: type[PcdetError], max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            if size > max_bytes:
                problem = f"the file has {size:,} bytes, and the limit for its kind is {max_bytes:,}"
                raise error(problem, path=path, fix="check that this is the file you meant")
            return file.read(size or _PIPE_BYTES)
    except OSError as cause:
        fix = "restore the file, or correct the path or list that names it"
        raise error(f"cannot read the file ({cause.strerror})", path=path, fix=fix) from cause
