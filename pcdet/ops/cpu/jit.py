"""How kernels are compiled and threaded."""

import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

# numba's fallback thread pool aborts the process when two threads enter it at once.
_pool_lock = threading.Lock()


def _compile(function: Callable[..., Any], **options: Any) -> Any:
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy", **options)
    except RuntimeError:  # no folder is writable: compile in every process
        return numba.njit(function, nogil=True, error_model="numpy", **options)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use and cache on disk.

    numba renews the cache only when the kernel's own file changes, so keep what it calls in that file.
    """
    return _compile(function)


def parallel_kernel(function: Callable[..., Any]) -> Any:
    return _compile(function, parallel=True)


def run_shares(serial: Any, parallel: Any, tasks: int, *arguments: Any) -> None:
    """Do `tasks` independent tasks on as many threads as torch uses.

    `serial(share, shares, *arguments)` does every `shares`-th task, and `parallel(shares, *arguments)` calls
    it once per share. One thread never starts numba's pool, which keeps the pool out of loader workers.
    """
    threads = torch.get_num_threads()
    shares = min(threads, tasks, numba.config.NUMBA_NUM_THREADS)
    if shares <= 1:
        serial(0, 1, *arguments)
        return
    with _pool_lock:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        parallel(shares, *arguments)
    # Where the two share one OpenMP runtime, starting numba's pool resets torch's thread count.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
