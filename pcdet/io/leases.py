"""Marks prepared folders as in use, so that another run's clean-up leaves them alone.

A lease is a shared lock on a file of the folder. It writes nothing, and ends with the process however that ends.
filelock's locks are exclusive and need a file of their own, which read-only data has no room for.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_held: dict[Path, BinaryIO] = {}  # the open files that carry this process's leases


def take_lease(file: Path) -> None:
    """Hold a lease on `file` until `leases_ending` or the process ends.

    Where locks do not work, there is no protection.
    """
    with suppress(OSError):
        handle = file.open("rb")
        earlier_handle = _held.get(file)  # perhaps on a file that has been replaced since
        _held[file] = handle
        if sys.platform != "win32":  # there, an open file is enough to keep its folder from being renamed
            fcntl.flock(handle, fcntl.LOCK_SH)
        if earlier_handle:
            earlier_handle.close()


@contextmanager
def unleased(file: Path) -> Iterator[None]:
    """Keep new leases off the file during the block.

    Raises:
        OSError: If a process holds a lease, or that cannot be told.
    """
    if sys.platform == "win32":
        yield
        return
    with file.open("r+b") as handle:  # NFS grants exclusive locks only to writers
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


@contextmanager
def leases_ending() -> Iterator[None]:
    """Give up the leases that were first taken within the block."""
    held_before = set(_held)
    try:
        yield
    finally:
        for file in set(_held) - held_before:
            handle = _held.pop(file)
            handle.close()
