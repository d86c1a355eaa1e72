"""Makes a pickle safe to hand to Python's unpickler, which trusts its numbers and lets it set any object's state.

One damaged byte can spell "store this as object 700,000,000", for which the unpickler clears a table of 11 GB, or give
a numpy type a state on which numpy crashes. Info files have tens of millions of opcodes, so the walk is compiled.
"""

import io
import mmap
import pickle
import pickletools
from typing import BinaryIO

import numpy as np

from pcdet.jit import kernel
from pcdet.structures.geometry import Array

# What follows an opcode.
_UNKNOWN, _NUMBER, _COUNTED_BYTES, _LINE, _TWO_LINES = range(5)
_COUNT_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_STOP = ord(pickle.STOP)
_FRAME = ord(pickle.FRAME)
_BUILD = ord(pickle.BUILD)
_TUPLE2 = ord(pickle.TUPLE2)
_BINPERSID = ord(pickle.BINPERSID)
_PUT = ord(pickle.PUT)
_LONG_BINPUT = ord(pickle.LONG_BINPUT)
_NEWLINE = ord("\n")
_ZERO = ord("0")
_SOUND = -1


def checked_copy(file: BinaryIO) -> BinaryIO:
    """Copy the pickle that starts at the file's position.

    Where the original sets an object's state, the copy calls the unpickler's `persistent_load` with the object and
    the state. It has no frames, which only serve buffering.

    Raises:
        pickle.UnpicklingError: If it is cut off, or has a length or an index that a file of its size cannot need.
    """
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        copy = io.BytesIO(bytes(2 * len(content)))  # the pages that are never written take no memory
        target = np.frombuffer(copy.getbuffer(), np.uint8)
        position = _copy_opcodes(np.frombuffer(content, np.uint8), file.tell(), _argument_table(), target)
    if position != _SOUND:
        raise pickle.UnpicklingError(f"it is damaged or cut off at byte {position:,}")
    return io.BufferedReader(copy)  # whose `peek` lets the unpickler read ahead


def _argument_table() -> Array:
    """`[256, 2]`: the kind of each opcode's argument, and the width of its number or its count in bytes."""
    table = np.full((256, 2), (_UNKNOWN, 0))
    for opcode in pickletools.opcodes:
        if opcode.arg is None:
            row = (_NUMBER, 0)
        elif opcode.arg.n >= 0:
            row = (_NUMBER, opcode.arg.n)
        elif opcode.arg.n in _COUNT_WIDTHS:
            row = (_COUNTED_BYTES, _COUNT_WIDTHS[opcode.arg.n])
        elif opcode.arg is pickletools.stringnl_noescape_pair:
            row = (_TWO_LINES, 0)
        else:
            row = (_LINE, 0)
        table[ord(opcode.code)] = row
    return table


@kernel
def _copy_opcodes(content: Array, position: int, arguments: Array, target: Array) -> int:
    """Fill `target`. Returns the position of the first opcode that cannot be right, or `_SOUND`."""
    size = len(content)
    written = 0
    while position < size:
        opcode = content[position]
        kind = arguments[opcode, 0]
        end = position + 1 + arguments[opcode, 1]
        if kind == _UNKNOWN or end > size:
            return position

        number = _little_endian(content, position + 1, end)
        if kind == _COUNTED_BYTES:
            end += number
        if kind >= _LINE:
            end = _after_line(content, end)
        if kind == _TWO_LINES:
            end = _after_line(content, end)
        if opcode == _PUT:
            number = _decimal(content, position + 1, end - 1)

        # An index counts the objects before it, and each of those took at least a byte.
        if end > size or (opcode in (_PUT, _LONG_BINPUT) and number > position):
            return position

        if opcode == _BUILD:
            target[written] = _TUPLE2
            target[written + 1] = _BINPERSID
            written += 2
        elif opcode != _FRAME:
            for source in range(position, end):
                target[written] = content[source]
                written += 1
        if opcode == _STOP:
            return _SOUND
        position = end
    return position


@kernel
def _little_endian(content: Array, start: int, end: int) -> int:
    """The unsigned number in some bytes, or the file's size if it is greater."""
    number = 0
    for position in range(end - 1, start - 1, -1):
        number = min(256 * number + content[position], len(content))
    return number


@kernel
def _decimal(content: Array, start: int, end: int) -> int:
    """The number that some digits spell, or the file's size if it is greater, or they are no digits."""
    number = 0
    for position in range(start, end):
        digit = np.int64(content[position]) - _ZERO
        if not 0 <= digit <= 9:
            return len(content)
        number = min(10 * number + int(digit), len(content))
    return number


@kernel
def _after_line(content: Array, position: int) -> int:
    while position < len(content) and content[position] != _NEWLINE:
        position += 1
    return position + 1
