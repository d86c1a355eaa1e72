"""Memory for the kernels' operands and results."""

import ctypes
import mmap

import torch
from torch import Tensor

from pcdet.ops.cpu.threads import ceil_div

_HUGE_PAGE = 2 << 20  # bytes
_USE_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)  # only Linux has it
_madvise = None
if _USE_HUGE_PAGES:
    _madvise = ctypes.CDLL(None).madvise


def empty_rows(rows: int, channels: int, dtype: torch.dtype) -> Tensor:
    """`[rows, channels]`, in huge pages where those are given on request.

    Faulting in small pages costs more than a kernel's pass over them.
    """
    tensor = torch.empty(rows, channels, dtype=dtype, device="cpu")
    start = ceil_div(tensor.data_ptr(), _HUGE_PAGE) * _HUGE_PAGE
    end = (tensor.data_ptr() + tensor.nbytes) // _HUGE_PAGE * _HUGE_PAGE
    if _madvise and end > start:
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _USE_HUGE_PAGES)
    return tensor


def widened(values: Tensor) -> Tensor:
    """Detached, and in float32 or better: numba has no half precision, and sums should not be kept in it."""
    return values.detach().to(torch.promote_types(values.dtype, torch.float32))
