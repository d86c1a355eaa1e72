"""Gets batches to a GPU while it works on the one before.

A GPU copies from pinned memory without the host's help, and a copy on a stream of its own runs beside the kernels. Both
only save time. So if either fails, the batch goes the ordinary way, where the guard meets any error that lasts.
"""

import contextlib
import functools
import math
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from pcdet.models import Batch, batch_to_device
from pcdet.structures.geometry import Array


class _Upload(NamedTuple):
    """Tensors on the device, which hold their values once `finished` has happened."""

    tensors: dict[str, Tensor]
    finished: torch.cuda.Event


class StagedBatch(dict[str, Any]):
    """A batch on the host, whose upload can begin before it is asked for. `to_device` picks that up."""

    _upload: _Upload | None = None

    @property
    def is_uploading(self) -> bool:
        """Whether an upload has begun, and has not been taken."""
        return self._upload is not None

    def start_upload(self, device: torch.device) -> None:
        """Queue the copies on the GPU's side stream."""
        with contextlib.suppress(RuntimeError):
            stream = _side_stream(device)
            with torch.cuda.stream(stream):
                tensors = {key: value for key, value in self.items() if isinstance(value, Tensor)}
                uploaded = {key: tensor.to(device, non_blocking=True) for key, tensor in tensors.items()}
            self._upload = _Upload(uploaded, stream.record_event())

    def take_upload(self, device: torch.device) -> dict[str, Tensor]:
        """The uploaded tensors, ready for the current stream. A retry gets none: the model may have changed them."""
        upload = self._upload
        self._upload = None
        if upload is None:
            return {}
        stream = torch.cuda.current_stream(device)
        stream.wait_event(upload.finished)
        for tensor in upload.tensors.values():
            tensor.record_stream(stream)  # or the next upload could reuse its memory while kernels still read it
        return upload.tensors


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Like `batch_to_device`, without copying again what is on its way."""
    entries = cast(dict[str, Any], batch)
    if isinstance(entries, StagedBatch):
        batch = cast(Batch, entries | entries.take_upload(device))
    return batch_to_device(batch, device)


def pinned_array(device: torch.device, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Like `np.empty`, in memory that this GPU copies from by itself. torch keeps such buffers for reuse."""
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or not size:
        return np.empty(shape, dtype)
    # Without the device, a new thread would open a context on the first GPU.
    with contextlib.suppress(RuntimeError), torch.cuda.device(device):
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy().view(dtype).reshape(shape)
    return np.empty(shape, dtype)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
