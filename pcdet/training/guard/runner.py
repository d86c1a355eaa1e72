"""Forward and backward on one micro-batch."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from pcdet.models import Batch
from pcdet.models.batch_parts import select_frames
from pcdet.ops.transfers import upload
from pcdet.runtime.devices import autocast, device_of
from pcdet.runtime.prefetch import to_device
from pcdet.runtime.ranks import Ranks
from pcdet.training.guard.micro_batches import MicroBatch, MicroBatchPlan
from pcdet.training.guard.recompute import recomputing
from pcdet.training.guard.snapshot import BufferSnapshot

LossTerms = Mapping[str, Tensor | float]
# (model, batch on the device) -> the mean loss over its frames, alone or with named terms to log.
LossFunction = Callable[[Any, Batch], Tensor | tuple[Tensor, LossTerms]]


def detector_loss(model: nn.Module, batch: Batch) -> tuple[Tensor, LossTerms]:
    """The loss function for a model that returns what OpenPCDet's do: `({"loss": loss}, terms, {})`."""
    result, terms, _ = model(batch)
    return result["loss"], terms


class MicroBatchRunner:
    """Moves a micro-batch to the device, runs forward, checks the loss, and runs backward.

    Attributes:
        device: the model's.
        in_lockstep: whether the model has synchronised BatchNorm, so that all ranks must run forward and backward
            together, or none.
    """

    def __init__(
        self, model: nn.Module, loss_fn: LossFunction, amp_dtype: torch.dtype | None, ranks: Ranks, in_lockstep: bool
    ) -> None:
        self.device = device_of(model)
        self.in_lockstep = in_lockstep
        self._model = model
        self._parameters = list(model.parameters())
        self._loss_fn = loss_fn
        self._amp_dtype = amp_dtype
        self._ranks = ranks

    def with_normalisers(self, batch: Batch, plan: MicroBatchPlan) -> Batch:
        """A loss that is divided by a count over the whole batch needs that count in every micro-batch."""
        count_normalisers = getattr(self._model, "loss_normalisers", None)
        if count_normalisers is None or len(plan.micro_batches) < 2:
            return batch
        normalisers = count_normalisers(select_frames(batch, plan.frames))
        return {**batch, "loss_normalisers": normalisers}

    def run(self, batch: Batch, micro_batch: MicroBatch, weight: float) -> dict[str, float]:
        """Add `weight` times the micro-batch's gradient to the parameters', and return its loss and terms.

        Raises:
            FloatingPointError: before backward, if the loss is not finite.
        """
        selected = select_frames(batch, micro_batch.frames, micro_batch.share)
        loss, terms = self._forward(to_device(selected, self.device), micro_batch.recompute)
        values = _read_on_host({**terms, "loss": loss})
        # Backward through a NaN can turn it into an index, and on a GPU that kills the process.
        if not self.all_agree(math.isfinite(values["loss"])):
            raise FloatingPointError(_describe_non_finite(values))
        self._backward(loss * weight, micro_batch.recompute)
        return values

    def all_agree(self, is_ready: bool) -> bool:
        """Whether this rank may go on. In lockstep that takes every rank to be ready, and otherwise only this one."""
        if not self.in_lockstep:
            return is_ready
        objections = upload(torch.tensor([float(not is_ready)]), self.device)
        self._ranks.all_reduce(objections)
        return objections.item() == 0

    def _forward(self, batch: Batch, recompute: bool) -> tuple[Tensor, LossTerms]:
        with ExitStack() as stack:
            if recompute:
                stack.enter_context(recomputing(self._model, self.device))
            stack.enter_context(autocast(self.device, self._amp_dtype))
            result = self._loss_fn(self._model, batch)
        if isinstance(result, Tensor):
            return result, {}
        return result

    def _backward(self, loss: Tensor, recompute: bool) -> None:
        if not recompute:
            _add_gradients(loss, self._parameters)
            return
        # Recomputation runs BatchNorm again, which would count this micro-batch twice in its statistics.
        after_forward = BufferSnapshot(self._model)
        _add_gradients(loss, self._parameters)
        after_forward.restore()


def _add_gradients(loss: Tensor, parameters: list[nn.Parameter]) -> None:
    """`loss.backward()`, with one addition for all the gradients. Autograd would launch one for each parameter."""
    totals = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    for parameter, _ in totals:
        parameter.grad = None
    try:
        loss.backward()
        reached = [(total, parameter.grad) for parameter, total in totals if parameter.grad is not None]
    finally:
        for parameter, total in totals:
            parameter.grad = total
    if reached:
        torch._foreach_add_([total for total, _ in reached], [gradient for _, gradient in reached])


def _read_on_host(values: LossTerms) -> dict[str, float]:
    """All values as floats, with one host read for all the tensors."""
    numbers = {}
    scalars = {}
    for name, value in values.items():
        if isinstance(value, Tensor):
            scalars[name] = value.detach().float().reshape(())
        else:
            numbers[name] = float(value)
    read = torch.stack(list(scalars.values())).tolist()
    return numbers | dict(zip(scalars, read, strict=True))


def _describe_non_finite(values: Mapping[str, float]) -> str:
    broken = [f"{name} is {value}" for name, value in values.items() if not math.isfinite(value)]
    return ", ".join(broken) or "another rank's loss is not finite"
