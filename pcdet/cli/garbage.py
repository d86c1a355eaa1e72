"""Keeps Python's garbage collector off the objects that torch and numba import: a third of a short command's time."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def few_full_collections(last_thing: bool) -> Iterator[None]:
    """Young garbage is collected as usual. If the block is the process's `last_thing`, its exit collects nothing."""
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], 1000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
        if last_thing:
            atexit.register(gc.freeze)
