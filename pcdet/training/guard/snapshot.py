"""Copies of what a forward pass changes besides the gradients: the model's buffers and the random generators."""

import random
from collections import defaultdict
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn


class BufferSnapshot:
    """A copy of every buffer of a model, such as BatchNorm's running statistics. Making it takes the first one.

    The copies are allocated once, so taking and restoring need no memory, and work when that has just run out.

    Attributes:
        saved: the copies.
        persistent: for each of them, whether the buffer goes into checkpoints.
    """

    def __init__(self, model: nn.Module) -> None:
        self._places: list[tuple[nn.Module, str]] = []
        for module in model.modules():
            self._places += [(module, name) for name, _ in module.named_buffers(recurse=False)]
        self._originals = self.current()
        self.saved = [buffer.clone() for buffer in self._originals]
        self.persistent = [name not in module._non_persistent_buffers_set for module, name in self._places]

        # A foreach copy is one kernel only among tensors of one type.
        self._indices_by_dtype: dict[torch.dtype, list[int]] = defaultdict(list)
        for i, buffer in enumerate(self.saved):
            self._indices_by_dtype[buffer.dtype].append(i)

    def index(self, module: nn.Module, name: str) -> int:
        """Where a module's buffer is, in `saved` and in `current()`."""
        return self._places.index((module, name))

    def current(self) -> list[Tensor]:
        """The live buffers. They are looked up afresh, because a module may assign a new tensor to a buffer's name."""
        buffers = [module._buffers[name] for module, name in self._places]
        return cast(list[Tensor], buffers)

    def take(self) -> None:
        """Copy the buffers as they are now."""
        self._originals = self.current()
        for i, buffer in enumerate(self._originals):
            if buffer.shape != self.saved[i].shape:
                self.saved[i] = torch.empty_like(buffer)
        self._copy(targets=self.saved, sources=self._originals)

    def restore(self) -> None:
        """Give each module the tensors that it had, with the values that they had."""
        for (module, name), buffer in zip(self._places, self._originals, strict=True):
            module._buffers[name] = buffer
        self._copy(targets=self._originals, sources=self.saved)

    @torch.no_grad()
    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for indices in self._indices_by_dtype.values():
            torch._foreach_copy_([targets[i] for i in indices], [sources[i] for i in indices])


class GeneratorStates:
    """The states, when it is made, of the global generators that a model may draw from."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._torch_on_gpu = None
        if device.type == "cuda":
            self._torch_on_gpu = torch.cuda.get_rng_state(device)
        self._torch_on_cpu = torch.get_rng_state()
        self._numpy = np.random.get_state()  # noqa: NPY002
        self._python = random.getstate()

    def restore(self) -> None:
        """Make the generators draw the same numbers again."""
        torch.set_rng_state(self._torch_on_cpu)
        if self._torch_on_gpu is not None:
            torch.cuda.set_rng_state(self._torch_on_gpu, self._device)
        np.random.set_state(self._numpy)  # noqa: NPY002
        random.setstate(self._python)


class Snapshot:
    """The buffers and the generators together. After `restore`, a retry gives the bits of an undisturbed step.

    Attributes:
        buffers: the buffers' copies, from which the reduction also learns how a step has changed them.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.buffers = BufferSnapshot(model)
        self._device = device
        self._generators = GeneratorStates(device)

    def take(self) -> None:
        """Remember the state before a step."""
        self.buffers.take()
        self._generators = GeneratorStates(self._device)

    def restore(self) -> None:
        """Go back to the state at the latest `take`."""
        self.buffers.restore()
        self._generators.restore()
