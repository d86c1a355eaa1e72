"""Runs kernels on torch's own threads. Those of a second pool would wait for cores on which torch's still spin."""

import contextlib
import ctypes
from collections.abc import Callable
from functools import cache

import torch

from pcdet.console import log

# What torch calls on each thread: a function of a range's start and end, and of a pointer to anything.
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def ceil_div(count: int, size: int) -> int:
    """How many parts of `size` it takes to cover `count`."""
    return -(-count // size)


def in_pieces(kernel: Callable[..., None], count: int, grain: int, *arguments: object) -> None:
    """Calls `kernel(start, stop, *arguments)` on pieces that cover `range(count)` and start at multiples of `grain`.

    Each thread takes the next piece when it is done with its last. The kernels release the interpreter's lock.
    """
    threads = min(torch.get_num_threads(), ceil_div(count, grain))
    if threads <= 1:
        kernel(0, count, *arguments)
        return
    parallel_for = _parallel_for()
    if parallel_for is None:
        kernel(0, count, *arguments)
        return

    kernel(0, 0, *arguments)  # any compiling happens here, on a stack of the usual size
    pieces = iter(_shrinking_pieces(count, grain, threads))
    errors: list[BaseException] = []

    def work(*_: object) -> None:
        try:
            for start, stop in pieces:
                kernel(start, stop, *arguments)
        except BaseException as error:  # ctypes would only print it
            errors.append(error)

    parallel_for(0, threads, 1, _Callback(work), None)
    work()  # nothing is left, unless a signal kept a thread from starting
    if errors:
        raise errors.pop()


def _shrinking_pieces(count: int, grain: int, threads: int) -> list[tuple[int, int]]:
    """Large pieces first, for few calls, and small ones last, so that all threads finish together."""
    pieces = []
    start = 0
    while start < count:
        grains = max(1, (count - start) // (2 * threads * grain))
        stop = min(count, start + grains * grain)
        pieces.append((start, stop))
        start = stop
    return pieces


@cache
def _parallel_for() -> Callable[..., object] | None:
    """From torch's stable C interface. Windows looks for a symbol in the named library alone."""
    for library in (torch._C.__file__, "torch_cpu.dll"):
        with contextlib.suppress(OSError, AttributeError):
            function = ctypes.CDLL(library).torch_parallel_for
            function.argtypes = (ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Callback, ctypes.c_void_p)
            return function
    log.warning("This build of torch does not lend its threads, so pcdet's CPU kernels use one.")
    return None
