"""What a forward pass changes besides the gradients: the buffers and the random generators."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class BufferSnapshot:
    """The copies are allocated once, so taking and restoring needs no memory."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [(module, name) for module in model.modules() for name, _ in module.named_buffers(recurse=False)]
        self._originals = self.current()
        self.saved = [buffer.clone() for buffer in self._originals]
        self.persistent = [name not in module._non_persistent_buffers_set for module, name in self._places]
        # A foreach copy is one kernel only among tensors of one type.
        self._by_type = [
            [i for i, buffer in enumerate(self.saved) if buffer.dtype == dtype]
            for dtype in {buffer.dtype for buffer in self.saved}
        ]

    def index(self, module: nn.Module, name: str) -> int:
        """Of a buffer, in `saved` and in `current()`."""
        return self._places.index((module, name))

    def current(self) -> list[Tensor]:
        """Looked up afresh, because a module may assign a new tensor to a buffer's name."""
        return [module._buffers[name] for module, name in self._places]  # type: ignore[misc]

    def take(self) -> None:
        self._originals = self.current()
        for i, buffer in enumerate(self._originals):
            if buffer.shape != self.saved[i].shape:
                self.saved[i] = torch.empty_like(buffer)
        self._copy(self.saved, self._originals)

    def restore(self) -> None:
        for (module, name), buffer in zip(self._places, self._originals, strict=True):
            module._buffers[name] = buffer
        self._copy(self._originals, self.saved)

    @torch.no_grad()
    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for group in self._by_type:
            torch._foreach_copy_([targets[i] for i in group], [sources[i] for i in group])


class Snapshot:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.buffers, self._device = BufferSnapshot(model), device
        self._generators: tuple[Any, ...] = ()

    def take(self) -> None:
        self.buffers.take()
        on_gpu = torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else None
        self._generators = torch.get_rng_state(), on_gpu, np.random.get_state(), random.getstate()  # noqa: NPY002

    def restore(self) -> None:
        self.buffers.restore()
        on_cpu, on_gpu, of_numpy, of_python = self._generators
        torch.set_rng_state(on_cpu)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, self._device)
        np.random.set_state(of_numpy)  # noqa: NPY002
        random.setstate(of_python)
