"""How a batch is cut into micro-batches, and what to try next when one of them fails."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pcdet.runtime.incidents import Action, Cause
from pcdet.training.guard.voxel_budget import VoxelBudget
from pcdet.training.settings import GuardSettings


@dataclass(frozen=True)
class MicroBatch:
    """The frames of one forward and backward.

    Attributes:
        frames: ascending indices into the batch.
        recompute: whether activations are dropped in forward, and computed again in backward.
        share: how much of the frames' voxels is kept, up to 1.
    """

    frames: tuple[int, ...]
    recompute: bool = False
    share: float = 1.0


class MicroBatchPlan:
    """The micro-batches of one step. Each failure changes the one that failed, until all succeed or none is left.

    Args:
        sizes: each frame's voxels. A frame with none is in no micro-batch.
        settings: the configured limits.
        budget: the limits that earlier steps have learned.

    Attributes:
        micro_batches: in the order in which they run.
        max_voxels: the most in a micro-batch of several frames. It is infinite if there is no limit.
    """

    def __init__(self, sizes: Sequence[int], settings: GuardSettings, budget: VoxelBudget) -> None:
        self._sizes = sizes
        self._settings = settings
        self._budget = budget
        self._max_frames = settings.frames_per_pass or math.inf
        self._retried_causes: set[Cause] = set()
        self._smallest_split = math.inf  # the voxels of the smallest micro-batch that had to be split
        self._smallest_recomputed = math.inf  # and of the smallest that needed recomputation
        self.max_voxels = min(settings.voxel_budget or math.inf, budget.split_above)
        self.micro_batches = self._pack([frame for frame, size in enumerate(sizes) if size])

    @property
    def frames(self) -> list[int]:
        """The frames of all micro-batches, in ascending order."""
        return sorted(frame for micro_batch in self.micro_batches for frame in micro_batch.frames)

    def voxels(self, micro_batch: MicroBatch) -> int:
        """How many voxels the micro-batch has, after any thinning."""
        return int(micro_batch.share * self._size_of(micro_batch.frames))

    def recover(self, failed: MicroBatch, cause: Cause) -> Action:
        """Change the plan after `failed` raised an error, and say how.

        The remedies come in the order of their harm. For exhausted memory that is: retry, split in two, recompute
        activations, thin the frame, skip it. A size limit leaves out the two that only free memory. An unknown error
        is retried and then skipped, and a non-finite loss is skipped at once. A step retries once for each cause.
        """
        if cause in (Cause.UNKNOWN, Cause.OUT_OF_MEMORY) and cause not in self._retried_causes:
            self._retried_causes.add(cause)
            return Action.RETRY
        action, replacements = self._smaller_than(failed, cause)
        position = self.micro_batches.index(failed)
        self.micro_batches[position : position + 1] = replacements
        return action

    def thinner_share(self, micro_batch: MicroBatch) -> float:
        """The share of its voxels that the micro-batch keeps if it is thinned once more."""
        return max(micro_batch.share / 2, self._settings.thinnest_share)

    def next_budget(self, has_lost_frames: bool) -> VoxelBudget:
        """The limits for later steps. A step that has lost frames teaches nothing: size may not be why they failed."""
        if has_lost_frames or not self._settings.learn_budget:
            return self._budget
        plain_sizes = [self.voxels(micro_batch) for micro_batch in self.micro_batches if not micro_batch.recompute]
        return self._budget.after_step(max(plain_sizes, default=0), self._smallest_split, self._smallest_recomputed)

    def _smaller_than(self, failed: MicroBatch, cause: Cause) -> tuple[Action, list[MicroBatch]]:
        """The next remedy, and the micro-batches that take the place of `failed`."""
        if cause not in (Cause.OUT_OF_MEMORY, Cause.SIZE_LIMIT):
            return Action.SKIP, []
        if len(failed.frames) > 1:
            self._smallest_split = min(self._smallest_split, self.voxels(failed))
            return Action.SPLIT, self._balance(failed.frames, count=2)
        if cause is Cause.OUT_OF_MEMORY and not failed.recompute:
            self._smallest_recomputed = min(self._smallest_recomputed, self.voxels(failed))
            return Action.RECOMPUTE, [replace(failed, recompute=True)]
        if failed.share > self._settings.thinnest_share:
            return Action.THIN, [replace(failed, share=self.thinner_share(failed))]
        return Action.SKIP, []

    def _pack(self, frames: Sequence[int]) -> list[MicroBatch]:
        """Try one micro-batch, then two, and so on, until all are within the limits."""
        for count in range(1, len(frames) + 1):
            micro_batches = self._balance(frames, count)
            if all(self._fits(micro_batch) for micro_batch in micro_batches):
                return micro_batches
        return []

    def _fits(self, micro_batch: MicroBatch) -> bool:
        if len(micro_batch.frames) == 1:  # a frame above the budget goes alone
            return True
        return len(micro_batch.frames) <= self._max_frames and self.voxels(micro_batch) <= self.max_voxels

    def _balance(self, frames: Sequence[int], count: int) -> list[MicroBatch]:
        """`count` micro-batches of about equal size: the largest frame first, each to the lightest that has room."""

        def load(group: list[int]) -> tuple[bool, int]:
            is_full = len(group) >= self._max_frames
            return is_full, self._size_of(group)

        groups: list[list[int]] = [[] for _ in range(count)]
        for frame in sorted(frames, key=lambda frame: -self._sizes[frame]):
            lightest = min(groups, key=load)
            lightest.append(frame)

        micro_batches = []
        for group in groups:
            recompute = self._size_of(group) > self._budget.recompute_above
            micro_batches.append(MicroBatch(tuple(sorted(group)), recompute))
        return micro_batches

    def _size_of(self, frames: Iterable[int]) -> int:
        return sum(self._sizes[frame] for frame in frames)
