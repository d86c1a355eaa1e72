"""The one reduction in which all ranks meet: it carries gradients, BatchNorm statistics, counts and status."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pcdet.runtime.ranks import Ranks
from pcdet.training.snapshot import BufferSnapshot


class Report(NamedTuple):
    """One rank's status. Every field travels as a float."""

    trained: float  # frames
    skipped: float
    failed: float  # it met a bug
    wants_to_stop: float
    split_above: float  # these four are its `Limits`
    recompute_above: float
    proven: float
    age: float
    finite: float = 1  # filled in on the device


class Meeting:
    """The gradients are views of one tensor, allocated once. A parameter that backward does not reach has zeros."""

    def __init__(self, parameters: list[nn.Parameter], buffers: BufferSnapshot, ranks: Ranks) -> None:
        kinds = {(parameter.dtype, parameter.device) for parameter in parameters}
        if len(kinds) != 1 or parameters[0].dtype not in (torch.float32, torch.float64):
            raise ValueError(f"the parameters must share one device, and be float32 or float64; they are {kinds}")
        self.parameters, self._buffers, self._ranks = parameters, buffers, ranks
        stored = [i for i, persistent in enumerate(buffers.persistent) if persistent and buffers.saved[i].numel()]
        usable = [buffers.saved[i].isfinite().all() for i in stored]  # a mask may hold -inf on purpose
        self._watched = [i for i, ok in zip(stored, torch.stack(usable).tolist() if usable else [], strict=True) if ok]
        self._shared = [i for i in self._watched if buffers.saved[i].dtype != torch.bool] if ranks.size > 1 else []

        sizes, buffer_sizes = [p.numel() for p in parameters], [buffers.saved[i].numel() for i in self._shared]
        sections = [sum(sizes), sum(buffer_sizes), ranks.size * len(Report._fields)]
        self._all = parameters[0].new_zeros(sum(sections))
        self.gradients, self._changes, table = self._all.split(sections)
        self._table = table.view(ranks.size, -1)
        self._views = [_shaped_like(p, flat) for p, flat in zip(parameters, self.gradients.split(sizes), strict=True)]
        self._buffer_sizes = buffer_sizes
        self.clear()

    def clear(self) -> None:
        self._all.zero_()
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.grad is not view:
                parameter.grad = view

    @torch.no_grad()
    def meet(self, own: Report) -> tuple[list[Report], float]:
        """All ranks' reports, and the norm of the summed gradients, in one host read.

        A rank whose gradients or statistics are not finite adds nothing to the sums.
        """
        buffers, norm = self._buffers.current(), torch.linalg.vector_norm(self.gradients)
        statistics = [buffers[i].flatten() for i in self._watched if buffers[i].is_floating_point()]
        finite = torch.cat([norm[None], *statistics]).isfinite().all()
        if self._ranks.size > 1:
            if self._shared:
                changes = [(buffers[i] - self._buffers.saved[i]).flatten().to(norm.dtype) for i in self._shared]
                self._changes.copy_(torch.cat(changes) * own.trained)
            self._all.masked_fill_(~finite, 0)
        row = self._table[self._ranks.rank]
        row.copy_(torch.tensor(own, dtype=row.dtype), non_blocking=True)
        row[-1] = finite
        if self._ranks.size > 1:
            self._ranks.add_up(self._all)
            norm = torch.linalg.vector_norm(self.gradients)
        *values, total_norm = torch.cat([self._table.flatten(), norm[None]]).tolist()
        width = len(Report._fields)
        reports = [Report(*values[start : start + width]) for start in range(0, len(values), width)]
        if not math.isfinite(total_norm):  # finite parts can overflow in their sum
            reports = [report._replace(finite=0) for report in reports]
        return reports, total_norm

    @torch.no_grad()
    def average_buffers(self, frames: int) -> None:
        """Give every rank the mean change, weighted by frames, so that all hold the same statistics."""
        buffers = self._buffers.current()
        for i, change in zip(self._shared, (self._changes / frames).split(self._buffer_sizes or 1), strict=False):
            change = change if buffers[i].is_floating_point() else change.round()
            buffers[i].copy_(self._buffers.saved[i] + change.view_as(buffers[i]).to(buffers[i].dtype))


def _shaped_like(parameter: Tensor, flat: Tensor) -> Tensor:
    """With the parameter's own strides, which a fused optimiser relies on under channels-last."""
    return flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
