"""Reads pickles of plain values and numpy arrays, and nothing that could run code."""

import codecs
import collections
import math
import pickle
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from pcdet.errors import DataError
from pcdet.io.documents import uncollected
from pcdet.io.pickle_opcodes import checked_copy
from pcdet.structures.geometry import Array

# numpy's own rebuilding functions, taken from how it pickles. Its versions 1 and 2 name their module differently.
_NUMPY_FUNCTIONS: dict[str, Any] = {
    "multiarray._reconstruct": np.zeros(1).__reduce__()[0],
    "multiarray.scalar": np.float64(0).__reduce__()[0],
    "numeric._frombuffer": np.zeros(1).__reduce_ex__(5)[0],
}
NUMPY_GLOBALS: dict[str, Any] = {
    **{f"numpy.core.{name}": function for name, function in _NUMPY_FUNCTIONS.items()},
    **{f"numpy._core.{name}": function for name, function in _NUMPY_FUNCTIONS.items()},
    "numpy.dtype": np.dtype,
}


def _array_class(*_: object) -> None:
    """Stands in for `ndarray`, whose constructor could lay object pointers over arbitrary bytes."""
    raise pickle.UnpicklingError("it calls numpy.ndarray directly")


def _empty_array(array_class: object, shape: object, dtype: DTypeLike) -> Array:
    """Stands in for numpy's `_reconstruct`. The array's shape and content follow as its state."""
    return np.empty(0, dtype)


_ALLOWED: dict[str, Any] = NUMPY_GLOBALS | {
    "numpy.dtype": lambda code, *_: np.dtype(str(code), copy=True),
    "numpy.ndarray": _array_class,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "collections.OrderedDict": collections.OrderedDict,
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),  # how protocol 2 spells bytes
    "__builtin__.bytes": lambda: b"",  # and empty ones
}


class _RestrictedUnpickler(pickle.Unpickler):
    """A pickle can call only what `find_class` gives it, and this gives only what is allowed."""

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {full_name}, and only plain values and arrays are loaded")
        return _ALLOWED[full_name]

    def persistent_load(self, pair: tuple[Any, Any]) -> Any:
        """Set an object's state, of which numpy checks too little. `checked_copy` leads every state here."""
        target, state = pair
        if type(target) is np.ndarray:
            _, shape, dtype, _, values = state
            if dtype.hasobject and (type(values) is not list or len(values) != math.prod(shape)):
                raise pickle.UnpicklingError("an array has another number of values than its shape says")
            target.__setstate__(state)
        elif isinstance(target, np.dtype):
            target.__setstate__(_described_type(target, state).__reduce__()[2])  # type: ignore[attr-defined]
        elif type(target) is collections.OrderedDict:
            vars(target).update(state)
        else:
            raise pickle.UnpicklingError(f"it sets the state of a {type(target).__name__}")
        return target


def _described_type(plain: np.dtype, state: tuple[Any, ...]) -> np.dtype:
    """The type that a state describes, built by numpy's public constructor. It takes the same memory as `plain`."""
    _, byte_order, subarray, names, fields, _, _, _, *metadata = state
    if subarray is not None:
        dtype = np.dtype(subarray)
    elif names is not None:
        formats, offsets = ([fields[name][part] for name in names] for part in (0, 1))
        dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": plain.itemsize})
    elif plain.kind in "mM":
        _, (unit, count, *_) = metadata[0]
        dtype = np.dtype(f"{byte_order}{plain.kind}8[{count}{unit.decode()}]")
    else:
        dtype = plain.newbyteorder(byte_order)
    if (dtype.kind, dtype.itemsize, dtype.hasobject) != (plain.kind, plain.itemsize, plain.hasobject):
        raise pickle.UnpicklingError("an array's type contradicts itself, or has records with Python objects")
    return dtype


def _load(file: BinaryIO) -> Any:
    return _RestrictedUnpickler(checked_copy(file)).load()


def read_pickle(path: Path) -> Any:
    """Read a pickle, such as one of OpenPCDet's info files.

    Raises:
        DataError: If it is unreadable, or holds anything but plain values and arrays.
    """
    try:
        with path.open("rb") as file, uncollected():
            return _load(file)
    except Exception as error:  # a damaged pickle can raise nearly anything
        fix = "restore the file, or move it away so that pcdet prepares its own"
        raise DataError(f"cannot load the pickle: {error}", path=path, fix=fix) from error


def read_pickled_npy(path: Path) -> Any:
    """Read the object that `np.save` pickled into a `.npy` file, such as a dict of arrays.

    Raises:
        DataError: If it is unreadable, or holds anything but plain values and arrays.
    """
    try:
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)  # later versions are only for very long headers
            return _load(file).item()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DataError(f"cannot load the pickle: {error}", path=path, fix="restore the file") from error
