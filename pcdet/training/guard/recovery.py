"""Accumulates a rank's gradients over its micro-batches, and recovers from their failures."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

from pcdet.models.batch_parts import size_unit
from pcdet.runtime.devices import free_memory
from pcdet.runtime.faults import Fault, RestartNeeded, examine
from pcdet.runtime.incidents import Action, Cause
from pcdet.training.guard.micro_batches import MicroBatch
from pcdet.training.guard.runner import MicroBatchRunner
from pcdet.training.guard.work import RankWork


class _Failure(NamedTuple):
    """Not the exception itself: its traceback would keep the activations alive during the next attempt."""

    micro_batch: MicroBatch
    fault: Fault


class GradientAccumulator:
    """Runs a plan's micro-batches until all succeed, changing the plan after each failure.

    Each micro-batch's loss is weighted by its frames, so every frame counts the same however the batch is cut.
    """

    def __init__(self, runner: MicroBatchRunner, world_size: int) -> None:
        self._runner = runner
        self._world_size = world_size

    def accumulate(self, work: RankWork, loss_scale: float, discard: Callable[[], None]) -> None:
        """Leave the gradients in the parameters, and the losses in `work`.

        Frames that cannot be trained on drop out of the plan. After a bug all do, and `work.bug` has the error: the
        other ranks must hear of it before it is raised.

        Args:
            work: this rank's batch and plan.
            loss_scale: the factor on the loss, and so on the gradients.
            discard: undoes an attempt. A failure leaves partial gradients, so all micro-batches then start again.

        Raises:
            RestartNeeded: if the device is lost, or the other ranks are left inside a collective.
        """
        while True:
            failure = self._attempt(work, loss_scale)
            if failure is None:
                return
            if not self._can_recover_from(failure.fault):
                self._give_up(work, failure)
            discard()
            if failure.fault.cause is Cause.BUG:
                work.plan.micro_batches.clear()
                work.report(Cause.BUG, Action.STOP, failure.fault.detail, failure.micro_batch)
                return
            self._change_plan(work, failure)

    def factor_to_mean(self, frames: int, loss_scale: float) -> float:
        """What turns the gradients that were accumulated over `frames` into those of the mean, unscaled loss."""
        return self._divisor(frames) / max(1, frames) / loss_scale

    def _divisor(self, frames: int) -> int:
        """Alone, a rank knows the step's frames before backward. Several ranks sum theirs, and divide afterwards."""
        if self._world_size == 1:
            return frames
        return 1

    def _attempt(self, work: RankWork, loss_scale: float) -> _Failure | None:
        """Run each micro-batch once, up to the first that fails."""
        frames = len(work.frames)
        batch = self._runner.with_normalisers(work.batch, work.plan)
        losses: dict[str, float] = {}
        for micro_batch in work.plan.micro_batches:
            weight = loss_scale * len(micro_batch.frames) / self._divisor(frames)
            try:
                values = self._runner.run(batch, micro_batch, weight)
            except RestartNeeded:
                raise
            except Exception as error:
                fault = examine(error, self._runner.device)
                if fault.cause is Cause.BUG:
                    work.bug = error
                return _Failure(micro_batch, fault)
            for name, value in values.items():
                losses[name] = losses.get(name, 0.0) + value * len(micro_batch.frames) / frames
        work.losses = losses
        return None

    def _can_recover_from(self, fault: Fault) -> bool:
        if fault.needs_new_process:
            return False
        # In lockstep all ranks see a non-finite loss together. Any other error leaves a collective half done.
        return not self._runner.in_lockstep or fault.cause is Cause.NON_FINITE

    def _give_up(self, work: RankWork, failure: _Failure) -> NoReturn:
        """There is no way to reach the reduction, so the other ranks learn of this from the process's end."""
        cause, detail = failure.fault
        if work.bug is not None:
            work.report(cause, Action.STOP, detail, failure.micro_batch)
            raise work.bug
        work.report(cause, Action.RESTART, detail, failure.micro_batch)
        raise RestartNeeded(detail)

    def _change_plan(self, work: RankWork, failure: _Failure) -> None:
        cause, detail = failure.fault
        if cause is Cause.OUT_OF_MEMORY:
            free_memory(self._runner.device)
        action = work.plan.recover(failure.micro_batch, cause)
        if action is Action.THIN:
            share = work.plan.thinner_share(failure.micro_batch)
            detail = f"keeping {share:.0%} of the frame's {size_unit(work.batch)}; {detail}"
        work.report(cause, action, detail, failure.micro_batch)
