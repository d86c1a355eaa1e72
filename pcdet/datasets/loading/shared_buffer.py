"""Memory that a loader worker writes a batch's large arrays to, and that the training process reads them from.

It is an anonymous file, so it does not count against `/dev/shm`, which is small in containers, and it vanishes with the
last process that has it open. It is used again for every batch, since fresh pages would cost more than the copy.
"""

import ctypes
import mmap
import os
import sys
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np

from pcdet.datasets.loading.collation import Frame
from pcdet.structures.fields import find_declaration
from pcdet.structures.geometry import Array

_ALIGNMENT = 64  # bytes
_MFD_CLOEXEC = 1  # from Linux's headers


class _Place(NamedTuple):
    """Stands for an array in the buffer."""

    offset: int  # bytes
    shape: tuple[int, ...]
    dtype: np.dtype


class SharedBuffer:
    """Make one with `create`, and give it to a worker as that starts.

    Args:
        descriptor: The file. Without one, the arrays stay in their frames.
    """

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor = descriptor
        self._used = 0  # bytes
        self._mapping: mmap.mmap | bytes = b""

    @classmethod
    def create(cls) -> "SharedBuffer":
        """A new, empty buffer."""
        return cls(_anonymous_file())

    def __reduce__(self) -> tuple[Any, ...]:
        if self._descriptor is None:
            return SharedBuffer, (None,)
        return _inherited_buffer, (reduction.DupFd(self._descriptor),)

    def close(self) -> None:
        """Let go of the file."""
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None
        self._mapping = b""

    def start_batch(self) -> None:
        """In the worker: write over the last batch, which the other process has collated by now."""
        self._used = 0

    def stow(self, frame: Frame) -> Frame:
        """In the worker: the frame, with places in the buffer for its large arrays."""
        return {name: self._write(value) if _is_bulk(name, value) else value for name, value in frame.items()}

    def fetch(self, frame: Frame) -> Frame:
        """The frame that `stow` was given. Its large arrays are views, which hold only until the next request."""
        return {name: self._view(value) if isinstance(value, _Place) else value for name, value in frame.items()}

    def _write(self, array: Array) -> _Place | Array:
        """An array that does not fit, as under a limit on the size of files, goes through the pipe."""
        if self._descriptor is None:
            return array
        try:
            written = os.pwrite(self._descriptor, np.ascontiguousarray(array).data, self._used)
        except OSError:
            return array
        if written < array.nbytes:
            return array
        place = _Place(self._used, array.shape, array.dtype)
        self._used += written + -written % _ALIGNMENT
        return place

    def _view(self, place: _Place) -> Array:
        assert self._descriptor is not None
        if len(self._mapping) < os.fstat(self._descriptor).st_size:
            self._mapping = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        return np.ndarray(place.shape, place.dtype, self._mapping, place.offset)


def _inherited_buffer(handle: Any) -> SharedBuffer:
    return SharedBuffer(handle.detach())


def _anonymous_file() -> int | None:
    """Its descriptor, if the system can make one. The C library is asked, since conda's Python lacks this call."""
    if sys.platform != "linux":
        return None
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create is None:
        return None
    descriptor = int(create(b"pcdet batch", _MFD_CLOEXEC))
    if descriptor < 0:
        return None
    return descriptor


def _is_bulk(name: str, value: Any) -> bool:
    """Whether it is an array of numbers that collation copies. It may keep a per-frame value as it is, in a list."""
    field = find_declaration(name)
    if field is None or field.per == "frame":
        return False
    return isinstance(value, np.ndarray) and value.size > 0 and value.dtype.kind in "biufc"
