"""Forward and backward over the parts of a batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from pcdet.models import Batch, batch_to_device
from pcdet.models.batch_parts import select_frames
from pcdet.runtime.devices import autocast
from pcdet.training.guard.micro_batches import MicroBatch
from pcdet.training.guard.recompute import recomputing
from pcdet.training.guard.snapshot import BufferSnapshot

# (model, batch on the device) -> the mean loss over its frames, alone or with named terms to log.
LossFunction = Callable[[Any, Batch], Tensor | tuple[Tensor, Mapping[str, Tensor | float]]]


def detector_loss(model: nn.Module, batch: Batch) -> tuple[Tensor, Mapping[str, Tensor | float]]:
    """For a model that returns what OpenPCDet's do."""
    result, terms, _ = model(batch)
    return result["loss"], terms


class MicroBatchRunner:
    def __init__(
        self, model: nn.Module, device: torch.device, loss_fn: LossFunction, amp_dtype: torch.dtype | None
    ) -> None:
        self._model, self._device, self._loss_fn, self._amp_dtype = model, device, loss_fn, amp_dtype
        self.all_agree: Callable[[bool], bool] = bool  # ranks that share statistics must all run backward, or none

    def with_normalisers(self, batch: Batch, passes: Sequence[MicroBatch]) -> Batch:
        """A loss that is divided by a count over the whole batch needs that count in every part."""
        normalisers = getattr(self._model, "loss_normalisers", None)
        if normalisers is None or len(passes) < 2:
            return batch
        frames = sorted(frame for part in passes for frame in part.frames)
        return {**batch, "loss_normalisers": normalisers(select_frames(batch, frames))}

    def run(self, batch: Batch, part: MicroBatch, weight: float) -> dict[str, float]:
        """Add `weight` times the part's gradient to the parameters', and return its loss and terms."""
        on_device = batch_to_device(select_frames(batch, part.frames, part.share), self._device)
        with (
            recomputing(self._model, self._device) if part.recompute else nullcontext(),
            autocast(self._device, self._amp_dtype),
        ):
            result = self._loss_fn(self._model, on_device)
        loss, terms = (result, {}) if isinstance(result, Tensor) else result
        values = _read({**terms, "loss": loss})
        # Backward through a NaN can turn it into an index, and on a GPU that kills the process.
        if not self.all_agree(math.isfinite(values["loss"])):
            broken = ", ".join(f"{name} is {value}" for name, value in values.items() if not math.isfinite(value))
            raise FloatingPointError(broken or "another rank's loss is not finite")
        after_forward = BufferSnapshot(self._model) if part.recompute else None
        (loss * weight).backward()
        if after_forward:
            after_forward.restore()
        return values


def _read(values: Mapping[str, Tensor | float]) -> dict[str, float]:
    """With one host read for all the tensors."""
    tensors = {name: value.detach().float().reshape(()) for name, value in values.items() if isinstance(value, Tensor)}
    numbers = {name: float(value) for name, value in values.items() if name not in tensors}
    return numbers | dict(zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True))
