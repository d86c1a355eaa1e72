"""The one place where a user's text file is decoded."""

import codecs
from pathlib import Path

from pcdet.errors import PcdetError

_PIPE_BYTES = 1 << 20  # a pipe has no size
_BYTE_ORDER_MARKS = ((codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))


def read_text(path: Path, error: type[PcdetError], max_bytes: int) -> str:
    """Read UTF-8, UTF-16 or Windows-1252 with any line ends. A failure is raised as `error`."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            if size > max_bytes:
                problem = f"the file has {size:,} bytes, and the limit for its kind is {max_bytes:,}"
                raise error(problem, path=path, fix="check that this is the file you meant")
            data = file.read(size or _PIPE_BYTES)
    except OSError as cause:
        fix = "restore the file, or correct the path or list that names it"
        raise error(f"cannot read the file ({cause.strerror})", path=path, fix=fix) from cause
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise error("this is not a text file", path=path, fix="restore it, or save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
