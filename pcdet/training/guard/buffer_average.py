"""Keeps the buffers of all ranks equal, by averaging how a step has changed them.

A model has hundreds of small buffers, and an operation on each would cost more than the all-reduce. So those of one
type are joined into one tensor.
"""

from collections import defaultdict

import torch
from torch import Tensor

from pcdet.training.guard.snapshot import BufferSnapshot


class BufferAverage:
    """Writes this rank's changes into a section of the tensor that is reduced, and applies their mean afterwards.

    Args:
        buffers: the model's buffers, with their values from the start of the step.
        indices: those of the buffers to average.

    Attributes:
        size: the elements of the section.
    """

    def __init__(self, buffers: BufferSnapshot, indices: list[int]) -> None:
        self._buffers = buffers
        by_dtype = defaultdict(list)
        for i in indices:
            by_dtype[buffers.saved[i].dtype].append(i)
        self._groups = list(by_dtype.values())
        self._group_sizes = [sum(buffers.saved[i].numel() for i in group) for group in self._groups]
        self._before: list[Tensor] = []  # each group's values from the start of the step
        self.size = sum(self._group_sizes)

    def write_changes(self, section: Tensor, frames: float) -> None:
        """Fill `section: [size]` with the changes, each times the `frames` that this rank has trained."""
        if not self._groups:
            return
        current = self._buffers.current()
        self._before = [_joined(self._buffers.saved, group) for group in self._groups]
        for group, before, changes in zip(self._groups, self._before, section.split(self._group_sizes), strict=True):
            torch.sub(_joined(current, group), before, out=changes)
        section.mul_(frames)

    def apply(self, section: Tensor, frames: int) -> None:
        """Set the buffers to their earlier values plus the mean change, from the sums over all ranks and `frames`."""
        if not self._groups:
            return
        current = self._buffers.current()
        mean_changes = (section / frames).split(self._group_sizes)
        for group, before, changes in zip(self._groups, self._before, mean_changes, strict=True):
            if not before.is_floating_point():  # a count, such as `num_batches_tracked`
                changes = changes.round()
            targets = [current[i] for i in group]
            pieces = (before + changes.to(before.dtype)).split([target.numel() for target in targets])
            torch._foreach_copy_(
                targets, [piece.view_as(target) for piece, target in zip(pieces, targets, strict=True)]
            )


def _joined(buffers: list[Tensor], group: list[int]) -> Tensor:
    return torch.cat([buffers[i].flatten() for i in group])
