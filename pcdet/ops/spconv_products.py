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


def convolve(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """`[N, in]`, `[taps, in, out]`, `[M, taps]` -> `[M, out]`."""
    filters = weight.detach().permute(2, 0, 1).contiguous()  # spconv's layout is [out, taps, in]
    pairs, pair_counts = _indice_pairs(table)
    with _calling_spconv(features.device):
        return ops.indice_conv(features.detach().contiguous(), filters, pairs, pair_counts, len(table))


def weight_gradient(features: Tensor, gradient: Tensor, table: Tensor) -> Tensor:
    """`[N, in]`, `[M, out]`, `[M, taps]` -> `[taps, in, out]`. spconv also computes an input gradient, unused here."""
    filters = features.new_zeros(gradient.shape[1], table.shape[1], features.shape[1])
    pairs, pair_counts = _indice_pairs(table)
    with _calling_spconv(features.device):
        _, filters_gradient = ops.indice_conv_backward(
            features.detach(), filters, gradient.detach(), pairs, pair_counts
        )
    return filters_gradient.permute(1, 2, 0)


def _indice_pairs(table: Tensor) -> tuple[Tensor, Tensor]:
    """A table in spconv's form: int32 `[input or output, tap, pair]` with each tap's pairs first, and their counts."""
    is_absent = table.T < 0
    output_rows = is_absent.byte().argsort(dim=1, stable=True)
    input_rows = table.T.gather(1, output_rows)
    pairs = torch.stack([input_rows, output_rows.int()]).contiguous()
    return pairs, (~is_absent).sum(1).int()


@contextmanager
def _calling_spconv(device: torch.device) -> Iterator[None]:
    """On a CPU, spconv gives wrong sums on more than one thread, and its backward asks for a CUDA stream."""
    threads = torch.get_num_threads()
    get_current_stream = ops.get_current_stream
    gpu: torch.device | int = -1  # selects none
    if device.type == "cuda":
        gpu = device
    try:
        if device.type == "cpu":
            torch.set_num_threads(1)
            ops.get_current_stream = lambda: 0
        with torch.autocast(device.type, enabled=False), torch.cuda.device(gpu):
            yield
    finally:
        torch.set_num_threads(threads)
        ops.get_current_stream = get_current_stream
