"""Memory for the kernels' results."""

import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # only Linux has it
_madvise = ctypes.CDLL(None).madvise if _ADVICE else None


def empty_rows(rows: int, channels: int, dtype: torch.dtype) -> Tensor:
    """In huge pages where those are given on request: faulting in small ones costs more than a pass over them."""
    tensor = torch.empty(rows, channels, dtype=dtype, device="cpu")
    first, end = -(-tensor.data_ptr() // _HUGE_PAGE), (tensor.data_ptr() + tensor.nbytes) // _HUGE_PAGE
    if _madvise and end > first:
        _madvise(ctypes.c_void_p(first * _HUGE_PAGE), ctypes.c_size_t((end - first) * _HUGE_PAGE), _ADVICE)
    return tensor
