"""Going back to a healthy state: after a divergence, or after a spike among the first steps."""

from dataclasses import dataclass

from pcdet.datasets.loading.frame_dataset import FrameDataset
from pcdet.errors import TrainingStopped
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.checkpointing.checkpointer import Checkpointer
from pcdet.training.checkpointing.run_state import RunState

_USUAL_RATE = 0.003  # for the advice


@dataclass
class Rollback:
    """Every rank calls the same method at the same step. Training then goes on from `state.resume_step`."""

    state: RunState
    saver: Checkpointer
    samples: FrameDataset
    learning_rate: float

    def after_divergence(self) -> None:
        """Try once more, past the batches that led there.

        Raises:
            TrainingStopped: the second time, or if nothing would be left to train. The healthy state is saved.
        """
        state = self.state
        growth = state.divergence.describe()
        suspects = state.divergence.suspect_steps()
        earlier = state.passed_over
        healthy = self.saver.find_healthy()
        if healthy is not None:
            state.load(healthy)
            state.divergence.begin_anew()  # or it would look for a still earlier state next time
        has_more_to_train = state.trained_steps > 0 or len(suspects) < state.epochs.steps - state.resume_step

        if healthy is not None and earlier is None and has_more_to_train:
            state.passed_over = suspects
            last = suspects.stop - 1
            detail = f"{growth}; going back to step {state.resume_step}, and past steps {suspects.start} to {last}"
            self._record(Incident(Cause.DIVERGED, Action.ROLL_BACK, self._frames(suspects), detail=detail))
            self.saver.go_on_from(healthy)
            return

        state.passed_over = None  # the next start trains every batch, and has a second try of its own
        self._record(Incident(Cause.DIVERGED, Action.STOP, detail=growth))
        if healthy is None:
            state.trained_steps = 0  # so that these weights are not saved
        self.saver.go_on_from(healthy)
        rate = min(self.learning_rate / 10, _USUAL_RATE)
        raise TrainingStopped(
            f"training has diverged{'' if earlier is None else ' again'}: {growth}\n"
            f"  The next start begins from the healthy weights of step {state.resume_step if healthy else 0}.",
            fix=f"lower the learning rate: run the same command with --set OPTIMIZATION.LR {rate:.2g}",
        )

    def after_early_spike(self) -> bool:
        """Take the first steps again, now that it is known what is usual. Returns whether that was possible."""
        start = self.saver.find_healthy()
        if start is None or start.content.get("guard_state", {}).get("spikes", {}).get("steps"):
            return False  # it may hold the spike itself; the guard has at least reset the statistics
        guard_state = self.state.guard.state_dict()
        passed_over = self.state.passed_over
        self.state.load(start)
        self.state.guard.load_state_dict(self.state.guard.state_dict() | {"spikes": guard_state["spikes"]})
        self.state.passed_over = passed_over
        self.saver.go_on_from(start)
        return True

    def _frames(self, steps: range) -> list[str]:
        epochs = self.state.epochs
        requests = [epochs.request(step, rank) for step in steps for rank in range(epochs.ranks)]
        return [frame for request in requests for frame in self.samples.frames(request)]

    def _record(self, incident: Incident) -> None:
        if self.saver.ranks.is_main:
            self.saver.evidence.record(incident)
