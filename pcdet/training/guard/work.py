"""One rank's share of one step: its batch, its plan, and what has come of them so far."""

from collections.abc import Callable, Iterable

from pcdet.models import Batch
from pcdet.models.batch_parts import frame_names, frame_sizes, size_unit, without_empty_voxels
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.guard.micro_batches import MicroBatch, MicroBatchPlan
from pcdet.training.guard.voxel_budget import VoxelBudget
from pcdet.training.settings import GuardSettings


class RankWork:
    """Making it plans the micro-batches, and reports frames without voxels and a batch that is over the budget.

    Args:
        batch: this rank's, or None if it has no frames.
        settings: the configured limits on a micro-batch.
        budget: the limits that this rank has learned.
        on_incident: called with each incident as it is recorded.

    Attributes:
        batch: the caller's, less any voxels without points.
        plan: the micro-batches, which change after a failure.
        offered_frames: how many frames have voxels, and so ought to be trained on.
        losses: the loss and its terms, as means over the frames, once every micro-batch has run.
        incidents: what has gone wrong so far.
        bug: the model's error, if it is one that no retry would get past.
    """

    def __init__(
        self,
        batch: Batch | None,
        settings: GuardSettings,
        budget: VoxelBudget,
        on_incident: Callable[[Incident], None],
    ) -> None:
        self.batch = without_empty_voxels(batch or {"batch_size": 0})
        sizes = frame_sizes(self.batch)
        self.plan = MicroBatchPlan(sizes, settings, budget)
        self.offered_frames = len(self.frames)
        self.losses: dict[str, float] = {}
        self.incidents: list[Incident] = []
        self.bug: Exception | None = None
        self._on_incident = on_incident

        for frame, size in enumerate(sizes):
            if size == 0:
                self.report(Cause.NO_VOXELS, Action.LEAVE_OUT, micro_batch=MicroBatch((frame,)))
        count = len(self.plan.micro_batches)
        if count > 1 and sum(sizes) > self.plan.max_voxels:
            detail = f"{count} micro-batches for a budget of {self.plan.max_voxels:,.0f} {size_unit(self.batch)}"
            self.report(Cause.OVER_BUDGET, Action.SPLIT, detail)

    @property
    def frames(self) -> list[int]:
        """The frames that are still in the plan, as ascending indices into the batch."""
        return self.plan.frames

    def frame_ids(self, frames: Iterable[int]) -> list[str]:
        """The names of the frames with these indices."""
        names = frame_names(self.batch)
        return [names[frame] for frame in frames]

    def report(self, cause: Cause, action: Action, detail: str = "", micro_batch: MicroBatch | None = None) -> None:
        """Record an incident about a micro-batch, or by default about all frames that are still in the plan."""
        if micro_batch is None:
            micro_batch = MicroBatch(tuple(self.frames))
        self.record(Incident(cause, action, self.frame_ids(micro_batch.frames), self.plan.voxels(micro_batch), detail))

    def record(self, incident: Incident) -> None:
        """Keep the incident for the step's result, and pass it on at once: the process may not live that long."""
        self.incidents.append(incident)
        self._on_incident(incident)
