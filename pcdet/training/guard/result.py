"""What a guarded step tells its caller."""

from dataclasses import dataclass
from typing import NamedTuple

from pcdet.runtime.incidents import Incident


@dataclass(frozen=True)
class StepResult:
    """What came of one call of `GuardedStep`.

    Attributes:
        committed: whether the weights moved. It is the same on every rank.
        frames: how many frames were trained on, over all ranks.
        losses: this rank's `loss` and its terms, as means over its frames. Empty if it added nothing to the step.
        grad_norm: the L2 norm of the mean gradient, before clipping. None unless the step committed.
        incidents: what went wrong on this rank, in order.
        stop_requested: whether `wants_to_stop` was true on any rank.
        learned_limit: whether some rank has lowered its voxel budget. That is a good moment for a checkpoint.
    """

    committed: bool
    frames: int
    losses: dict[str, float]
    grad_norm: float | None
    incidents: list[Incident]
    stop_requested: bool
    learned_limit: bool = False


def uncommitted_result(incidents: list[Incident], stop_requested: bool) -> StepResult:
    """The result of a step that has left no trace."""
    return StepResult(False, frames=0, losses={}, grad_norm=None, incidents=incidents, stop_requested=stop_requested)


class StepSummary(NamedTuple):
    """What the trainer needs to know about a step, beyond its result. It is the same on every rank.

    Attributes:
        weight_sizes: of each trainable parameter, before the update; see `weight_sizes.py`.
        loss: the mean over all trained frames. None unless the step committed.
        skipped_frames: how many frames had voxels and were not trained on, over all ranks.
        called_off: whether some rank called the step off.
        exposed_spike: whether this step showed one of the first steps, which has committed, to be a spike.
    """

    weight_sizes: list[float]
    loss: float | None = None
    skipped_frames: int = 0
    called_off: bool = False
    exposed_spike: bool = False
