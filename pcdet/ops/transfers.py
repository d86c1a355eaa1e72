"""Copies between the host and a device, with as few stalls as can be.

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


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors of any shapes and types from one device, on the CPU, with one host read for all."""
    if any(tensor.is_cpu for tensor in tensors) or not tensors:
        return [tensor.cpu() for tensor in tensors]
    packed = torch.cat([tensor.contiguous().flatten().view(torch.uint8) for tensor in tensors]).cpu()
    pieces = packed.split([tensor.nbytes for tensor in tensors])
    # The copy aligns each piece for its type.
    return [piece.clone().view(tensor.dtype).view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
