"""The one table that says what an exception means."""

import re

import torch

from pcdet.errors import PcdetError
from pcdet.runtime.incidents import Cause
from pcdet.sparse import SparseTensorError

# The first row that matches, by class or by message, decides. Libraries raise plain RuntimeErrors for most of
# these, and a dead device makes any later call fail, allocations included.
_TABLE: tuple[tuple[Cause, tuple[type[BaseException], ...], tuple[str, ...]], ...] = (
    (Cause.BUG, (PcdetError, SparseTensorError), ()),
    (
        Cause.LOST_DEVICE,
        (),
        (
            r"device-side assert",
            r"illegal (memory access|instruction)",
            r"misaligned address",
            r"unspecified launch failure",
            r"launch timed out",
            r"uncorrectable (ECC|NVLink)",
            r"CUDA error: unknown error",
            r"cuda (execution )?failed with error (7\d\d|999)\b",
        ),
    ),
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
            r"could not create a (primitive|memory)$",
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
            r"no kernel image is available",
        ),
    ),
)
_LONGEST_DETAIL = 500


class RestartNeeded(RuntimeError):
    """This process can no longer be trusted. Save nothing; start a new one from the last checkpoint."""


def classify(error: BaseException) -> Cause:
    for cause, classes, messages in _TABLE:
        if isinstance(error, classes) or any(re.search(text, str(error), re.IGNORECASE) for text in messages):
            return cause
    return Cause.UNKNOWN


def describe(error: BaseException) -> str:
    """One line, which unlike the exception keeps no activations alive."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_DETAIL]
