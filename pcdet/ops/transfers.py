"""Copies from the host that do not stall it.

After `torch.tensor(..., device=gpu)`, `new_tensor` or a plain `.to(gpu)`, the host waits until the GPU has finished all
that was queued, as it does for a read. So does indexing with a list. The GPU then idles while the queue fills again.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device | str) -> Tensor:
    """`values.to(device)`, without waiting where that is safe.

    CUDA stages pageable memory before it returns, so `values` may be dropped at once. Apple's GPUs may read it later,
    and a copy towards the host would be read unfinished.
    """
    return values.to(device, non_blocking=torch.device(device).type not in ("cpu", "mps"))


def constant(values: Sequence[float] | Sequence[Sequence[float]], like: Tensor) -> Tensor:
    """`like.new_tensor(values)`, without waiting."""
    return upload(torch.tensor(values, dtype=like.dtype), like.device)
