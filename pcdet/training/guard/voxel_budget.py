"""What a rank has learned about the micro-batches that fit its memory."""

import math
from typing import NamedTuple

LIFETIME = 1000  # steps after which limits are forgotten, in case the memory has come back
_HEADROOM = 0.9  # a limit lies this far below the size that failed


class VoxelBudget(NamedTuple):
    """Limits that spare later steps the failures of earlier ones. Checkpoints store the fields in this order.

    Attributes:
        split_above: a batch with more voxels is split before its first attempt.
        recompute_above: a micro-batch with more voxels recomputes its activations from the start.
        proven: the voxels of the largest micro-batch that has worked since the last failure.
        age: steps since the last failure.
    """

    split_above: float = math.inf
    recompute_above: float = math.inf
    proven: float = 0
    age: float = 0

    def after_step(self, worked: float, needed_split: float, needed_recompute: float) -> "VoxelBudget":
        """The budget after a step in which every frame was trained on.

        A failure at a proven size teaches nothing: something else took the memory, and splitting every later
        batch would change BatchNorm's statistics for no reason. It does void the proof, so a lasting loss of
        memory is learned at the next failure.

        Args:
            worked: the voxels of the largest micro-batch that worked without recomputation.
            needed_split: those of the smallest that had to be split. Infinite if none had to.
            needed_recompute: those of the smallest that needed recomputation. Infinite if none did.
        """
        has_failed = min(needed_split, needed_recompute) < math.inf
        if has_failed:
            return VoxelBudget(
                split_above=self._lowered(self.split_above, needed_split),
                recompute_above=self._lowered(self.recompute_above, needed_recompute),
                proven=worked,
            )
        proven = max(self.proven, worked)
        if self.age >= LIFETIME:
            return VoxelBudget(proven=proven)
        return self._replace(proven=proven, age=self.age + 1)

    def is_below(self, other: "VoxelBudget") -> bool:
        """Whether either limit is stricter than the other budget's."""
        return self.split_above < other.split_above or self.recompute_above < other.recompute_above

    def _lowered(self, limit: float, failed_size: float) -> float:
        if not self.proven < failed_size < math.inf:
            return limit
        safe_size = max(self.proven, int(_HEADROOM * failed_size))
        return min(limit, safe_size)
