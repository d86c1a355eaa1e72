"""The one table that says what an exception means."""

import re
from typing import NamedTuple

import torch

from pcdet.errors import PcdetError
from pcdet.ops.device_health import DeviceLost, check_device, is_fatal
from pcdet.runtime.incidents import Cause
from pcdet.sparse import SparseTensorError

# Once oneDNN has failed to get memory for its generated code, it gives this error for the rest of the thread's life.
_BROKEN_ONEDNN = r"could not create a primitive$"
# The first row that matches, by class or by message, decides. Libraries raise plain RuntimeErrors for most of these.
_TABLE: tuple[tuple[Cause, tuple[type[BaseException], ...], tuple[str, ...]], ...] = (
    (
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
    (Cause.SIZE_LIMIT, (), (r"exceeds? int32 range", r"32-?bit ?index", r"more than INT_MAX")),
    (Cause.NON_FINITE, (FloatingPointError,), (r"returned nan values",)),
    (
        Cause.BUG,
        (AttributeError, ImportError, KeyError, NameError, NotImplementedError, TypeError),
        (
            r"N == input\.dim\(0\)",
            r"shapes cannot be multiplied",
            r"must match the size of tensor",
            r"sizes of tensors must match",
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
_LONGEST_DETAIL = 500


class RestartNeeded(RuntimeError):
    """This process can no longer be trusted. Save nothing; start a new one from the last checkpoint."""


class Fault(NamedTuple):
    """What an exception means. Unlike the exception, it keeps no activations alive."""

    cause: Cause
    detail: str

    @property
    def needs_new_process(self) -> bool:
        return self.cause is Cause.LOST_DEVICE or re.search(_BROKEN_ONEDNN, self.detail) is not None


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
    """By the error alone."""
    if isinstance(error, PcdetError | SparseTensorError):
        return Cause.BUG
    if is_fatal(error):
        return Cause.LOST_DEVICE
    for cause, classes, messages in _TABLE:
        if isinstance(error, classes) or any(re.search(text, str(error), re.IGNORECASE) for text in messages):
            return cause
    return Cause.UNKNOWN


def describe(error: BaseException) -> str:
    """One line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_DETAIL]
