"""Keeps Python's garbage collector off the objects that torch and numba import: a third of a short command's time."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_COLLECTIONS_BETWEEN_FULL_ONES = 1000  # of the middle generation; Python's default is 10


@contextmanager
def few_full_collections(ends_process: bool) -> Iterator[None]:
    """Within the block, young garbage is collected as usual, but old objects are rarely examined.

    Args:
        ends_process: Whether the process exits after the block. Its exit then collects nothing.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTIONS_BETWEEN_FULL_ONES)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
        if ends_process:
            atexit.register(gc.freeze)
