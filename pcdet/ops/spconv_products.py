"""The `spconv` backend: its gather, multiply and scatter kernels, on pcdet's neighbour tables.

Rows are sorted and unique by the time that they get here, so spconv never sees a duplicate.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pcdet.errors import ConfigError

try:
    from spconv.pytorch import ops
except ImportError as error:
    fix = "install pcdet with its extra, as in pip install '.[spconv]', or any spconv 2 that suits your CUDA"
    raise ConfigError(f"the spconv backend needs spconv ({error})", fix=fix) from error

MAX_BYTES = 2**31 - 1  # of one matrix


def accepts(operator: str, features: Tensor, other: Tensor, table: Tensor) -> bool:
    """False for what spconv would fail on: no rows, a matrix past its limit, or a type that it lacks."""
    elements = max(len(features), len(table)) * max(features.shape[1], other.shape[-1])
    dtypes = (torch.float32, torch.float16) if features.is_cuda else (torch.float32,)
    return (
        len(features) > 0
        and len(table) > 0
        and elements * features.element_size() <= MAX_BYTES
        and features.dtype in dtypes
    )


def convolve(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    filters = weight.detach().permute(2, 0, 1).contiguous()
    with _tamed(features.device):
        return ops.indice_conv(features.detach().contiguous(), filters, *_pairs(table), len(table))


def weight_gradient(features: Tensor, gradient: Tensor, table: Tensor) -> Tensor:
    filters = features.new_zeros(gradient.shape[1], table.shape[1], features.shape[1])
    with _tamed(features.device):
        _, for_filters = ops.indice_conv_backward(features.detach(), filters, gradient.detach(), *_pairs(table))
    return for_filters.permute(1, 2, 0)


def _pairs(table: Tensor) -> tuple[Tensor, Tensor]:
    """int32 `[input or output, tap, pair]`, with each tap's pairs first, and their counts."""
    absent = table.T < 0
    targets = absent.byte().argsort(dim=1, stable=True)
    return torch.stack([table.T.gather(1, targets), targets.int()]).contiguous(), (~absent).sum(1).int()


@contextmanager
def _tamed(device: torch.device) -> Iterator[None]:
    """On a CPU, spconv gives wrong sums on more than one thread, and its backward asks for a CUDA stream."""
    threads, get_stream = torch.get_num_threads(), ops.get_current_stream
    try:
        if device.type == "cpu":
            torch.set_num_threads(1)
            ops.get_current_stream = lambda: 0
        with torch.autocast(device.type, enabled=False), torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    finally:
        torch.set_num_threads(threads)
        ops.get_current_stream = get_stream
