"""The one reduction in which all ranks meet: it carries gradients, BatchNorm statistics, counts and status."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pcdet.runtime.ranks import Ranks
from pcdet.training.guard.snapshot import BufferSnapshot
from pcdet.training.guard.spikes import SpikeWatch

# A parameter's size is its root mean square, and at least this: a bias starts at 0, and may well reach 1.
_LEAST_VECTOR_SIZE = 1.0
_LEAST_MATRIX_SIZE = 0.03


class RankStatus(NamedTuple):
    """One rank's status. Every field travels as a float."""

    trained: float  # frames
    skipped: float
    loss: float  # the mean over its trained frames
    failed: float  # it met a bug
    abstains: float  # it calls the step off
    wants_to_stop: float
    split_above: float  # these four are its `VoxelBudget`
    recompute_above: float
    proven: float
    age: float
    finite: float = 1  # these two are filled in on the device
    calm: float = 1  # no spike

    @property
    def is_sound(self) -> bool:
        """Whether its gradients and statistics are in the sums."""
        return bool(self.finite and self.calm)


class Minutes(NamedTuple):
    """What the host learns from a meeting. All but the last two fields are the same on every rank."""

    reports: list[RankStatus]
    gradient_norm: float  # of the sum, still scaled
    summed_levels: list[float]  # over the frames of the sound ranks; see `spikes.py`
    weight_sizes: list[float]
    own_levels: list[float]
    own_usual_levels: list[float]


class GradientReducer:
    """The gradients are views of one tensor, allocated once. A parameter that backward does not reach has zeros."""

    def __init__(
        self, parameters: list[nn.Parameter], buffers: BufferSnapshot, spikes: SpikeWatch, ranks: Ranks
    ) -> None:
        kinds = {(parameter.dtype, parameter.device) for parameter in parameters}
        if len(kinds) != 1 or parameters[0].dtype not in (torch.float32, torch.float64):
            raise ValueError(f"the parameters must share one device, and be float32 or float64; they are {kinds}")
        self.parameters = parameters
        self._buffers = buffers
        self._spikes = spikes
        self._ranks = ranks
        stored = [i for i, persistent in enumerate(buffers.persistent) if persistent and buffers.saved[i].numel()]
        usable = [buffers.saved[i].isfinite().all() for i in stored]  # a mask may hold -inf on purpose
        self._watched = [i for i, ok in zip(stored, torch.stack(usable).tolist() if usable else [], strict=True) if ok]
        self._shared = (
            [i for i in self._watched if buffers.saved[i].dtype != torch.bool] if ranks.world_size > 1 else []
        )

        sizes = [parameter.numel() for parameter in parameters]
        self._buffer_sizes = [buffers.saved[i].numel() for i in self._shared]
        sections = [
            sum(sizes),
            sum(self._buffer_sizes),
            spikes.size,
            len(sizes),
            ranks.world_size * len(RankStatus._fields),
        ]
        self._all = parameters[0].new_zeros(sum(sections))
        self.gradients, self._changes, self._levels, self._weight_norms, table = self._all.split(sections)
        self._table = table.view(ranks.world_size, -1)
        self._views = [_shaped_like(p, flat) for p, flat in zip(parameters, self.gradients.split(sizes), strict=True)]
        self.clear()

    def clear(self) -> None:
        self._all.zero_()
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.grad is not view:
                parameter.grad = view

    @torch.no_grad()
    def reduce(self, own: RankStatus, unscaling: float, micro_batches: int, skips_in_a_row: int) -> Minutes:
        """Reduce, and read the results in one host read. A rank that is not sound adds nothing to the sums.

        Args:
            own: this rank's status.
            unscaling: turns its gradients into those of the mean loss over its frames.
            micro_batches: how often its BatchNorms have run in this step.
            skips_in_a_row: the steps just before this one that trained nothing.
        """
        buffers = self._buffers.current()
        norm = torch.linalg.vector_norm(self.gradients)
        statistics = [buffers[i].flatten() for i in self._watched if buffers[i].is_floating_point()]
        is_finite = torch.cat([norm[None], *statistics]).isfinite().all()
        measured = self._spikes.measure(norm * unscaling, micro_batches, skips_in_a_row)
        self._levels.copy_(measured.levels * own.trained)
        if self._ranks.world_size > 1:
            if self._shared:
                changes = [(buffers[i] - self._buffers.saved[i]).flatten().to(norm.dtype) for i in self._shared]
                self._changes.copy_(torch.cat(changes) * own.trained)
            self._all.masked_fill_(~(is_finite & measured.is_calm), 0)
        if self._ranks.is_main:  # another kind of GPU could round them otherwise, and then decide otherwise
            self._weight_norms.copy_(_norms(self.parameters))
        row = self._table[self._ranks.rank]
        row.copy_(torch.tensor(own, dtype=row.dtype), non_blocking=True)
        row[-2] = is_finite
        row[-1] = measured.is_calm
        if self._ranks.world_size > 1:
            self._ranks.all_reduce(self._all)
            norm = torch.linalg.vector_norm(self.gradients)

        *rows, [total_norm], summed_levels, weight_norms, own_levels, usual_levels = _read_together(
            *self._table, norm[None], self._levels, self._weight_norms, measured.levels, measured.usual
        )
        reports = [RankStatus(*values) for values in rows]
        if not math.isfinite(total_norm):  # finite parts can overflow in their sum
            reports = [report._replace(finite=0) for report in reports]
        weight_sizes = list(map(_weight_size, self.parameters, weight_norms))
        return Minutes(reports, total_norm, summed_levels, weight_sizes, own_levels, usual_levels)

    @torch.no_grad()
    def average_buffers(self, frames: int) -> None:
        """Give every rank the mean change, weighted by frames, so that all hold the same statistics."""
        buffers = self._buffers.current()
        for i, change in zip(self._shared, (self._changes / frames).split(self._buffer_sizes or 1), strict=False):
            change = change if buffers[i].is_floating_point() else change.round()
            buffers[i].copy_(self._buffers.saved[i] + change.view_as(buffers[i]).to(buffers[i].dtype))


@torch.no_grad()
def read_weight_sizes(parameters: list[nn.Parameter]) -> list[float]:
    """Those that a meeting gives, for a moment when there is none."""
    return list(map(_weight_size, parameters, _norms(parameters).tolist()))


def _norms(parameters: list[nn.Parameter]) -> Tensor:
    return torch.stack(torch._foreach_norm(tuple(parameters)))


def _read_together(*vectors: Tensor) -> list[list[float]]:
    values = iter(torch.cat(vectors).tolist())
    return [list(itertools.islice(values, len(vector))) for vector in vectors]


def _weight_size(parameter: Tensor, norm: float) -> float:
    least = _LEAST_MATRIX_SIZE if parameter.ndim > 1 else _LEAST_VECTOR_SIZE
    return max(norm / math.sqrt(max(1, parameter.numel())), least)  # in this order, a NaN stays


def _shaped_like(parameter: Tensor, flat: Tensor) -> Tensor:
    """With the parameter's own strides, which a fused optimiser relies on under channels-last."""
    return flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
