"""Sends objects with large arrays through a pipe, without a second copy of them."""

import io
import mmap
import pickle
from multiprocessing.connection import Connection
from typing import Any

import numpy as np


class ArrayPickler(pickle.Pickler):
    """Pickles an array that maps a whole file as that file's name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap):
            return np.load, (value.filename, "r")
        return NotImplemented


def send(pipe: Connection, value: object) -> None:
    """Send a small pickle, and then each of its arrays straight from the array's own memory."""
    outline = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    ArrayPickler(outline, protocol=5, buffer_callback=buffers.append).dump(value)
    views = [buffer.raw() for buffer in buffers]
    pipe.send((outline.getvalue(), [len(view) for view in views]))
    for view in views:
        if len(view):
            pipe.send_bytes(view)


def receive(pipe: Connection) -> Any:
    """The object that `send` was given at the pipe's other end."""
    outline, sizes = pipe.recv()
    buffers = [bytearray(size) for size in sizes]
    for buffer in buffers:
        if len(buffer):
            pipe.recv_bytes_into(buffer)
    return pickle.loads(outline, buffers=buffers)
