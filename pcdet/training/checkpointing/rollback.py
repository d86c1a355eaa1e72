"""Going back to a healthy state: after a divergence, or after a spike among the first steps."""

from dataclasses import dataclass
from typing import NoReturn

from pcdet.datasets.loading.frame_dataset import FrameDataset
from pcdet.errors import TrainingStopped
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.checkpointing.checkpoint_folder import Checkpoint
from pcdet.training.checkpointing.checkpointer import Checkpointer
from pcdet.training.checkpointing.run_state import RunState

_USUAL_RATE = 0.003  # for the advice


@dataclass
class Rollback:
    """Every rank calls the same method at the same step. Training then goes on from `state.resume_step`.

    Attributes:
        state: what goes back.
        checkpointer: finds the healthy checkpoint.
        dataset: names the frames of the steps that are left out.
        learning_rate: the configured one, for the advice.
    """

    state: RunState
    checkpointer: Checkpointer
    dataset: FrameDataset
    learning_rate: float

    def after_divergence(self) -> None:
        """Go back, to try once more without the batches that led there.

        Raises:
            TrainingStopped: the second time, or if nothing would be left to train. The healthy state is saved.
        """
        state = self.state
        growth = state.divergence.describe()
        suspects = state.divergence.suspect_steps()
        is_second_time = state.passed_over is not None

        healthy = self.checkpointer.find_healthy()
        if healthy is None:
            self._stop(None, growth, is_second_time)
        state.load(healthy)
        state.divergence.begin_anew()  # or it would look for a still earlier state next time
        remaining_steps = state.schedule.total_steps - state.resume_step
        would_train_nothing = state.trained_steps == 0 and len(suspects) >= remaining_steps
        if is_second_time or would_train_nothing:
            self._stop(healthy, growth, is_second_time)

        state.passed_over = suspects
        last = suspects.stop - 1
        detail = f"{growth}; going back to step {state.resume_step}, and past steps {suspects.start} to {last}"
        self._record(Incident(Cause.DIVERGED, Action.ROLL_BACK, self._frames_of(suspects), detail=detail))
        self.checkpointer.go_on_from(healthy)

    def after_early_spike(self) -> bool:
        """Take the first steps again, now that it is known what is usual. Returns whether that was possible."""
        start = self.checkpointer.find_healthy()
        if start is None or _has_watched_steps(start):
            return False  # it may hold the spike itself; the guard has at least reset the statistics
        guard = self.state.guard
        usual_levels = guard.state_dict()["spikes"]
        passed_over = self.state.passed_over

        self.state.load(start)
        guard.load_state_dict(guard.state_dict() | {"spikes": usual_levels})
        self.state.passed_over = passed_over
        self.checkpointer.go_on_from(start)
        return True

    def _stop(self, healthy: Checkpoint | None, growth: str, is_second_time: bool) -> NoReturn:
        """End the run, and leave it so that the next start begins from healthy weights."""
        self.state.passed_over = None  # the next start trains every batch, and has a second try of its own
        self._record(Incident(Cause.DIVERGED, Action.STOP, detail=growth))
        healthy_step = self.state.resume_step
        if healthy is None:
            healthy_step = 0
            self.state.trained_steps = 0  # so that these weights are not saved
        self.checkpointer.go_on_from(healthy)

        problem = "training has diverged"
        if is_second_time:
            problem += " again"
        rate = min(self.learning_rate / 10, _USUAL_RATE)
        raise TrainingStopped(
            f"{problem}: {growth}\n  The next start begins from the healthy weights of step {healthy_step}.",
            fix=f"lower the learning rate: run the same command with --set OPTIMIZATION.LR {rate:.2g}",
        )

    def _frames_of(self, steps: range) -> list[str]:
        """The ids of the frames that all ranks take in these steps."""
        schedule = self.state.schedule
        frames = []
        for step in steps:
            for rank in range(schedule.world_size):
                frames += self.dataset.frames(schedule.request(step, rank))
        return frames

    def _record(self, incident: Incident) -> None:
        if self.checkpointer.ranks.is_main:
            self.checkpointer.recorder.record(incident)


def _has_watched_steps(checkpoint: Checkpoint) -> bool:
    """Whether it was saved after the watch for spikes had seen its first step."""
    spikes = checkpoint.content.get("guard_state", {}).get("spikes", {})
    return bool(spikes.get("steps"))
