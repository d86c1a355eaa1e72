"""What a rank has learned about the passes that fit, in voxels."""

import math
from typing import NamedTuple

LIFETIME = 1000  # steps after which limits are forgotten, in case the memory has come back
_HEADROOM = 0.9  # a limit lies this far below the size that failed


class VoxelBudget(NamedTuple):
    split_above: float = math.inf
    recompute_above: float = math.inf
    proven: float = 0  # the largest pass that has worked since the last failure
    age: float = 0  # steps since a limit was learned

    def after_step(self, worked: float, needed_split: float, needed_recompute: float) -> "VoxelBudget":
        """From the step's largest plain pass that worked, and the smallest that did not (infinite if none).

        A failure at a proven size teaches nothing: something else took the memory, and splitting every later
        batch would change BatchNorm's statistics for no reason. It does void the proof, so a lasting loss of
        memory is learned at the next failure.
        """
        if min(needed_split, needed_recompute) == math.inf:
            proven = max(self.proven, worked)
            return (
                VoxelBudget(proven=proven) if self.age >= LIFETIME else self._replace(proven=proven, age=self.age + 1)
            )

        def lowered(limit: float, failed: float) -> float:
            return min(limit, max(self.proven, int(_HEADROOM * failed))) if self.proven < failed < math.inf else limit

        return VoxelBudget(
            lowered(self.split_above, needed_split), lowered(self.recompute_above, needed_recompute), worked
        )

    def is_below(self, other: "VoxelBudget") -> bool:
        return self.split_above < other.split_above or self.recompute_above < other.recompute_above
