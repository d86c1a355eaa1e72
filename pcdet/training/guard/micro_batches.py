"""How a batch is cut into passes, and what to try next when a pass does not fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pcdet.runtime.incidents import Action, Cause
from pcdet.training.guard.voxel_budget import VoxelBudget
from pcdet.training.settings import GuardSettings


@dataclass(frozen=True)
class MicroBatch:
    """One forward and backward."""

    frames: tuple[int, ...]
    recompute: bool = False
    share: float = 1.0  # of the voxels


class MicroBatchPlan:
    """The passes of one step. Each failure changes the pass that failed, until all fit or none is left."""

    def __init__(self, sizes: Sequence[int], settings: GuardSettings, limits: VoxelBudget) -> None:
        self._sizes, self._settings, self._limits = sizes, settings, limits
        self._freed = self._retried = False
        self._needed_split = self._needed_recompute = math.inf  # the smallest such passes
        self.budget = min(settings.voxel_budget or math.inf, limits.split_above)
        self.passes = self._pack([frame for frame, size in enumerate(sizes) if size])

    def voxels(self, part: MicroBatch) -> int:
        return int(part.share * sum(self._sizes[frame] for frame in part.frames))

    def recover(self, failed: MicroBatch, cause: Cause) -> Action:
        """Change the plan after `failed` raised, and say how."""
        if cause is Cause.UNKNOWN and not self._retried:
            self._retried = True
            return Action.RETRY
        if cause is Cause.OUT_OF_MEMORY and not self._freed:
            self._freed = True
            return Action.RETRY
        action, instead = self._smaller(failed, cause)
        position = self.passes.index(failed)
        self.passes[position : position + 1] = instead
        return action

    def learned(self) -> VoxelBudget:
        """The limits for later steps. Ask only once the step has worked, or the failures may not be about size."""
        if not self._settings.learn_budget:
            return self._limits
        worked = max((self.voxels(part) for part in self.passes if not part.recompute), default=0)
        return self._limits.after_step(worked, self._needed_split, self._needed_recompute)

    def _smaller(self, failed: MicroBatch, cause: Cause) -> tuple[Action, list[MicroBatch]]:
        if cause not in (Cause.OUT_OF_MEMORY, Cause.SIZE_LIMIT):
            return Action.SKIP, []
        if len(failed.frames) > 1:
            self._needed_split = min(self._needed_split, self.voxels(failed))
            return Action.SPLIT, self._balance(failed.frames, 2)
        if cause is Cause.OUT_OF_MEMORY and not failed.recompute:
            self._needed_recompute = min(self._needed_recompute, self.voxels(failed))
            return Action.RECOMPUTE, [replace(failed, recompute=True)]
        if failed.share > self._settings.thinnest_share:
            return Action.THIN, [replace(failed, share=max(failed.share / 2, self._settings.thinnest_share))]
        return Action.SKIP, []

    def _pack(self, frames: Sequence[int]) -> list[MicroBatch]:
        """Few passes within the budget. A frame above it goes alone."""
        most_frames = self._settings.frames_per_pass or math.inf
        for count in range(1, len(frames) + 1):
            passes = self._balance(frames, count)
            fits = (
                len(p.frames) == 1 or (len(p.frames) <= most_frames and self.voxels(p) <= self.budget) for p in passes
            )
            if all(fits):
                return passes
        return []

    def _balance(self, frames: Sequence[int], count: int) -> list[MicroBatch]:
        """The largest frame first, each to the lightest pass that has room."""
        most_frames, groups = self._settings.frames_per_pass or math.inf, [list[int]() for _ in range(count)]
        for frame in sorted(frames, key=lambda frame: -self._sizes[frame]):
            min(groups, key=lambda group: (len(group) >= most_frames, sum(self._sizes[f] for f in group))).append(frame)
        passes = [MicroBatch(tuple(sorted(group))) for group in groups]
        return [replace(part, recompute=self.voxels(part) > self._limits.recompute_above) for part in passes]
