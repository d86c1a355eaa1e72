"""The one table that says what an exception means: a lack of memory, a bad number, a bug, or a lost device."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from pcdet.errors import PcdetError
from pcdet.ops.device_health import DeviceLost, check_device, is_fatal
from pcdet.runtime.incidents import Cause
from pcdet.sparse import SparseTensorError


class _Rule(NamedTuple):
    """An error has `cause` if it is of one of the classes, or if its message matches one of the patterns."""

    cause: Cause
    classes: tuple[type[BaseException], ...]
    patterns: tuple[str, ...]

    def matches(self, error: BaseException) -> bool:
        if isinstance(error, self.classes):
            return True
        return any(re.search(pattern, str(error), re.IGNORECASE) for pattern in self.patterns)


# Once oneDNN has failed to get memory for its generated code, it gives this error for the rest of the thread's life.
_BROKEN_ONEDNN = r"could not create a primitive$"
# The first rule that matches decides. Libraries raise plain RuntimeErrors for most of these.
_RULES = (
    _Rule(
        Cause.OUT_OF_MEMORY,
        (torch.OutOfMemoryError, MemoryError),
        (
            r"out of memory",
            r"cuda (execution )?failed with error 2\b",
            r"can(no|')t allocate memory",
            r"not enough memory",
            r"bad[_ ]alloc",
            r"STATUS_\w*ALLOC\w*_FAILED",
            r"cudaErrorMemoryAllocation",
            r"unable to find (a valid cuDNN algorithm|an engine)",
            r"could not create a memory$",
            _BROKEN_ONEDNN,
        ),
    ),
    _Rule(Cause.SIZE_LIMIT, (), (r"exceeds? int32 range", r"32-?bit ?index", r"more than INT_MAX")),
    _Rule(Cause.NON_FINITE, (FloatingPointError,), (r"returned nan values",)),
    _Rule(
        Cause.BUG,
        (AttributeError, ImportError, KeyError, NameError, NotImplementedError, TypeError),
        (
            r"N == input\.dim\(0\)",
            r"shapes cannot be multiplied",
            r"must match the size of tensor",
            r"sizes of tensors must match",
            r"stack expects each tensor to be equal size",
            r"expanded size of the tensor",
            r"is invalid for input of size",
            r"target size .* (must be the same as|is different to the) input size",
            r"dimension out of range",
            r"too many indices for",
            r"shape of the mask .* does not match",
            r"expected input\[.*\] to have \d+ channels",
            r"running_mean should contain",
            r"tensors to be on the same device",
            r"input type .* and (weight|bias) type",
            r"modified by an inplace operation",
            r"does not require grad",
            r"backward through the graph a second time",
            # Mixed types. cuDNN's errors may quote a program that has "dtype=" in it.
            r"\bdtypes?\b(?!=)",
            r"scalar types?\b",
            r"the same (data )?type",
            r"result type \S+ can't be cast",
            r"not implemented for '\w+'",
            r"tensors used as indices must be",
            # Tensors where arrays belong
            r"can't convert \S+ device type tensor",
            r"can't call numpy\(\)",
            # A build of torch or of a library for another GPU
            r"no kernel image is available",
            r"invalid device function",
            r"PTX was compiled with an unsupported toolchain",
            r"STATUS_ARCH_MISMATCH",
        ),
    ),
)
_LONGEST_DETAIL = 500  # characters


class RestartNeeded(RuntimeError):
    """This process can no longer be trusted. Save nothing; start a new one from the last checkpoint.

    It follows a lost device, such as after a device-side assert, an optimiser's update that failed halfway, and the
    loss of another rank.
    """


class Fault(NamedTuple):
    """What an exception means. Unlike the exception and its traceback, it keeps no activations alive.

    Attributes:
        cause: the kind of trouble, which decides what is done about it.
        detail: the error's class and message, on one line.
    """

    cause: Cause
    detail: str

    @property
    def needs_new_process(self) -> bool:
        """Whether every later call would fail as well."""
        if self.cause is Cause.LOST_DEVICE:
            return True
        return re.search(_BROKEN_ONEDNN, self.detail) is not None


def examine(error: BaseException, device: torch.device) -> Fault:
    """Classify the error, and ask the device whether it still works.

    A GPU reports an assert at whichever call comes next, often as a failure of cuDNN or cuBLAS.
    """
    cause = classify(error)
    if cause is not Cause.LOST_DEVICE:
        try:
            check_device(device)
        except DeviceLost as lost:
            return Fault(Cause.LOST_DEVICE, f"{describe(lost)}; first seen as {describe(error)}")
    return Fault(cause, describe(error))


def classify(error: BaseException) -> Cause:
    """The cause, by the error's class and message alone."""
    if isinstance(error, PcdetError | SparseTensorError):
        return Cause.BUG
    if is_fatal(error):
        return Cause.LOST_DEVICE
    for rule in _RULES:
        if rule.matches(error):
            return rule.cause
    return Cause.UNKNOWN


def describe(error: BaseException) -> str:
    """The error's class and message, on one line of limited length."""
    words = f"{type(error).__name__}: {error}".split()
    return " ".join(words)[:_LONGEST_DETAIL]


@contextmanager
def escalating_fatal_errors(device: torch.device) -> Iterator[None]:
    """Turn any error after which only a new process can go on into `RestartNeeded`. Others pass as they are."""
    try:
        yield
    except RestartNeeded:
        raise
    except Exception as error:
        fault = examine(error, device)
        if fault.needs_new_process:
            raise RestartNeeded(fault.detail) from error
        raise
