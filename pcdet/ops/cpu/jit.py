"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use and cache on disk.

    numba renews the cache only when the kernel's own file changes, so keep what it calls in that file.
    """
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:  # no folder is writable: compile in every process
        return numba.njit(function, nogil=True, error_model="numpy")
