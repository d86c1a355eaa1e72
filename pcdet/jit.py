"""How kernels are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import FunctionCache


class _ForgivingCache(FunctionCache):
    """A disk cache that may fail to write. numba's raises if the disk is full, in whatever first calls the kernel."""

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, compiled)


def kernel(function: Callable[..., Any]) -> Any:
    """A decorator that compiles a function with numba on first use, and caches it on disk.

    The kernel releases the interpreter's lock, checks no bounds, and divides by zero as numpy does.

    numba renews the cache only when the kernel's own file changes, so keep what it calls in that file.
    """
    dispatcher = numba.njit(function, nogil=True, error_model="numpy")
    with contextlib.suppress(RuntimeError):  # no folder is writable: compile in every process
        dispatcher._cache = _ForgivingCache(function)  # what `cache=True` does, with numba's own class
    return dispatcher
