"""The one all-reduce of a step, which takes the place of DistributedDataParallel.

Everything that the ranks share lies in one flat tensor, in five sections:

    | gradients | changes in the buffers | levels | weight norms | one status for each rank |

Each rank fills in its part and leaves zeros elsewhere, so a sum both adds up the first three sections and gathers the
last two. One host read then brings back all that the step decides by.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pcdet.ops.transfers import constant
from pcdet.runtime.ranks import Ranks
from pcdet.training.guard.buffer_average import BufferAverage
from pcdet.training.guard.snapshot import BufferSnapshot
from pcdet.training.guard.spikes import SpikeWatch
from pcdet.training.guard.status import RankStatus
from pcdet.training.guard.weight_sizes import sizes_from_norms, weight_norms

_FINITE_COLUMN = RankStatus._fields.index("is_finite")
_CALM_COLUMN = RankStatus._fields.index("is_calm")


class Reduction(NamedTuple):
    """What the host learns from the all-reduce. All but the last two fields are the same on every rank.

    Attributes:
        statuses: of each rank.
        gradient_norm: the L2 norm of the summed gradient, which is still scaled.
        summed_levels: the levels of the sound ranks, each times its frames; see `spikes.py`.
        weight_sizes: of each parameter; see `weight_sizes.py`.
        local_levels: this rank's levels.
        local_usual_levels: what those were held against.
    """

    statuses: list[RankStatus]
    gradient_norm: float
    summed_levels: list[float]
    weight_sizes: list[float]
    local_levels: list[float]
    local_usual_levels: list[float]

    @property
    def is_finite(self) -> bool:
        """Whether the gradients and running statistics of every rank are finite."""
        return all(status.is_finite for status in self.statuses)


class GradientReducer:
    """Owns the flat tensor, which is allocated once. Each parameter's `grad` is a view of it.

    So backward writes straight into what is reduced, and a parameter that backward does not reach has zeros.

    Args:
        parameters: the trainable ones.
        buffers: the model's buffers, with their values from the start of the step.
        spikes: judges this rank's step before it enters the sums.
        ranks: the process group.

    Attributes:
        gradients: `[all elements of all parameters]`, the first section.
    """

    def __init__(
        self, parameters: list[nn.Parameter], buffers: BufferSnapshot, spikes: SpikeWatch, ranks: Ranks
    ) -> None:
        kinds = {(parameter.dtype, parameter.device) for parameter in parameters}
        if len(kinds) != 1 or parameters[0].dtype not in (torch.float32, torch.float64):
            raise ValueError(f"the parameters must share one device, and be float32 or float64; they are {kinds}")
        self._parameters = parameters
        self._buffers = buffers
        self._spikes = spikes
        self._ranks = ranks

        # Indices of the buffers that must stay finite, and of those that are averaged over the ranks.
        self._checked_buffers = _finite_persistent_buffers(buffers)
        shared_buffers = []
        if ranks.world_size > 1:
            shared_buffers = [i for i in self._checked_buffers if buffers.saved[i].dtype != torch.bool]
        self._buffer_average = BufferAverage(buffers, shared_buffers)

        parameter_sizes = [parameter.numel() for parameter in parameters]
        section_sizes = [
            sum(parameter_sizes),
            self._buffer_average.size,
            spikes.size,
            len(parameters),
            ranks.world_size * len(RankStatus._fields),
        ]
        self._flat = parameters[0].new_zeros(sum(section_sizes))
        sections = self._flat.split(section_sizes)
        self.gradients = sections[0]
        self._buffer_changes = sections[1]
        self._levels = sections[2]
        self._weight_norms = sections[3]
        self._statuses = sections[4].view(ranks.world_size, -1)

        pieces = self.gradients.split(parameter_sizes)
        self._views = [_shaped_like(parameter, piece) for parameter, piece in zip(parameters, pieces, strict=True)]
        self.clear()

    def reduces_exactly(self, parameters: list[nn.Parameter]) -> bool:
        """Whether it was made for these very parameters."""
        return list(map(id, parameters)) == list(map(id, self._parameters))

    def clear(self) -> None:
        """Zero everything, and give back its view to any parameter that has lost it, as to `zero_grad`."""
        self._flat.zero_()
        for parameter, view in zip(self._parameters, self._views, strict=True):
            if parameter.grad is not view:
                parameter.grad = view

    @torch.no_grad()
    def reduce(self, status: RankStatus, to_mean: float, micro_batches: int, skips_in_a_row: int) -> Reduction:
        """Judge this rank's step on the device, sum over the ranks, and read the results in one host read.

        Args:
            status: this rank's.
            to_mean: turns its gradients into those of the mean loss over its frames.
            micro_batches: how often its BatchNorms have run in this step.
            skips_in_a_row: the steps just before this one that trained nothing.
        """
        buffers = self._buffers.current()
        norm = torch.linalg.vector_norm(self.gradients)
        statistics = [buffers[i].flatten() for i in self._checked_buffers if buffers[i].is_floating_point()]
        is_finite = torch.cat([norm[None], *statistics]).isfinite().all()
        measured = self._spikes.measure(norm * to_mean, micro_batches, skips_in_a_row)

        self._levels.copy_(measured.levels * status.trained_frames)
        if self._ranks.world_size > 1:
            self._buffer_average.write_changes(self._buffer_changes, status.trained_frames)
            is_sound = is_finite & measured.is_calm
            self._flat.masked_fill_(~is_sound, 0)  # or one rank's NaN would spoil the sums of all
        if self._ranks.is_main:  # another kind of GPU could round them otherwise, and then decide otherwise
            self._weight_norms.copy_(weight_norms(self._parameters))
        row = self._statuses[self._ranks.rank]
        row.copy_(constant(status, like=row))
        row[_FINITE_COLUMN] = is_finite
        row[_CALM_COLUMN] = measured.is_calm

        if self._ranks.world_size > 1:
            self._ranks.all_reduce(self._flat)
            norm = torch.linalg.vector_norm(self.gradients)
        return self._read(norm, measured.levels, measured.usual)

    @torch.no_grad()
    def average_buffers(self, frames: int) -> None:
        """Give every rank the mean change, weighted by frames, so that all hold the same statistics."""
        self._buffer_average.apply(self._buffer_changes, frames)

    def _read(self, norm: Tensor, local_levels: Tensor, local_usual_levels: Tensor) -> Reduction:
        """Join all that the host needs, so that it waits for the device once."""
        vectors = [norm[None], self._levels, self._weight_norms, local_levels, local_usual_levels, *self._statuses]
        [gradient_norm], summed_levels, norms, levels, usual_levels, *rows = _read_together(vectors)
        statuses = [RankStatus(*row) for row in rows]
        if not math.isfinite(gradient_norm):  # finite parts can overflow in their sum
            statuses = [status._replace(is_finite=0) for status in statuses]
        weight_sizes = sizes_from_norms(self._parameters, norms)
        return Reduction(statuses, gradient_norm, summed_levels, weight_sizes, levels, usual_levels)


def _finite_persistent_buffers(buffers: BufferSnapshot) -> list[int]:
    """The indices of the buffers that a checkpoint holds, less any that is not finite now: a mask may hold -inf."""
    stored = [i for i, persistent in enumerate(buffers.persistent) if persistent and buffers.saved[i].numel()]
    if not stored:
        return []
    are_finite = torch.stack([buffers.saved[i].isfinite().all() for i in stored]).tolist()
    return [i for i, is_finite in zip(stored, are_finite, strict=True) if is_finite]


def _read_together(vectors: list[Tensor]) -> list[list[float]]:
    """Each vector as a list, with one host read for all."""
    values = torch.cat(vectors).tolist()
    lists = []
    start = 0
    for vector in vectors:
        lists.append(values[start : start + len(vector)])
        start += len(vector)
    return lists


def _shaped_like(parameter: Tensor, flat: Tensor) -> Tensor:
    """A view of `flat` with the parameter's own strides, which a fused optimiser relies on under channels-last."""
    strides = torch.empty_like(parameter, device="meta").stride()
    return flat.as_strided(parameter.shape, strides)
