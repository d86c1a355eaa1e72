"""What each rank tells the others about its step, and what they all conclude from that."""

from collections.abc import Sequence
from typing import NamedTuple

from pcdet.training.guard.voxel_budget import VoxelBudget
from pcdet.training.guard.work import RankWork


class RankStatus(NamedTuple):
    """One rank's row in the reduction. It travels in the gradients' tensor, so every field is a float.

    Attributes:
        trained_frames: how many frames went through forward and backward.
        skipped_frames: how many had voxels, and did not.
        loss: the mean over the trained frames.
        met_bug: whether the model raised an error that no retry would get past.
        calls_off: whether the rank could not get its batch, so that all must discard the step.
        wants_to_stop: whether its loop wants to end after this step.
        split_above: with the next three fields, its `VoxelBudget` if the step commits.
        is_finite: whether its gradients and running statistics are. It is filled in on the device.
        is_calm: whether they are no spike. It is filled in on the device too.
    """

    trained_frames: float
    skipped_frames: float
    loss: float
    met_bug: float
    calls_off: float
    wants_to_stop: float
    split_above: float
    recompute_above: float
    proven: float
    age: float
    is_finite: float = 1
    is_calm: float = 1

    @classmethod
    def of(cls, work: RankWork, calls_off: bool, wants_to_stop: bool) -> "RankStatus":
        """The status of a rank whose micro-batches have run."""
        trained_frames = len(work.frames)
        skipped_frames = work.offered_frames - trained_frames
        budget = work.plan.next_budget(has_lost_frames=skipped_frames > 0)
        return cls(
            trained_frames=trained_frames,
            skipped_frames=skipped_frames,
            loss=work.losses.get("loss", 0),
            met_bug=work.bug is not None,
            calls_off=calls_off,
            wants_to_stop=wants_to_stop,
            **budget._asdict(),
        )

    @property
    def is_sound(self) -> bool:
        """Whether its gradients and statistics are in the sums."""
        return bool(self.is_finite and self.is_calm)

    @property
    def voxel_budget(self) -> VoxelBudget:
        """Every rank keeps every rank's budget, so that the main one can save them all."""
        return VoxelBudget(self.split_above, self.recompute_above, self.proven, self.age)


class StepTotals(NamedTuple):
    """A step over all ranks.

    Attributes:
        trained_frames: how many frames are in the summed gradient.
        skipped_frames: how many had voxels and are not, those of ranks that are not sound included.
        mean_loss: over the trained frames, or None if there are none.
        is_called_off: whether any rank calls the step off.
        stop_requested: whether any rank wants to stop.
    """

    trained_frames: int
    skipped_frames: int
    mean_loss: float | None
    is_called_off: bool
    stop_requested: bool

    @classmethod
    def over(cls, statuses: Sequence[RankStatus]) -> "StepTotals":
        """Add up the status of every rank."""
        sound = [status for status in statuses if status.is_sound]
        trained_frames = int(sum(status.trained_frames for status in sound))
        offered_frames = int(sum(status.trained_frames + status.skipped_frames for status in statuses))
        mean_loss = None
        if trained_frames:
            mean_loss = sum(status.loss * status.trained_frames for status in sound) / trained_frames
        return cls(
            trained_frames=trained_frames,
            skipped_frames=offered_frames - trained_frames,
            mean_loss=mean_loss,
            is_called_off=any(status.calls_off for status in statuses),
            stop_requested=any(status.wants_to_stop for status in statuses),
        )
