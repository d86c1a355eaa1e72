"""A training step as a transaction: it commits whole, or leaves no trace.

A plain step runs forward, backward and the optimiser's update, and any failure ends the run. A guarded one has five
stages, which `GuardedStep._step` takes in order:

1. **Plan.** The batch is cut into micro-batches that fit the memory. Usually there is just one.
2. **Snapshot.** What forward changes besides the gradients is copied: BatchNorm's statistics and the random generators.
3. **Accumulate.** Forward and backward run on each micro-batch. If one fails, the gradients are zeroed, the snapshot is
   restored, and all start again with a changed plan: retried, split, recomputed, thinned, or without the frames that
   failed. Each rank does this on its own, since forward and backward have no collective.
4. **Reduce.** One all-reduce sums the gradients, and tells every rank how the others fared. A rank whose gradient is
   not finite, or is a spike far beyond those of recent steps, adds nothing.
5. **Commit or discard.** If any frame was trained on, every rank clips the same gradient and updates its weights.
   Otherwise every rank restores its snapshot. Skipped frames count against a budget, past which training stops.

The weights and the optimiser change only in the last stage, so they need no copy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pcdet.console import log
from pcdet.errors import ConfigError, TrainingStopped
from pcdet.models import Batch
from pcdet.runtime.devices import device_of
from pcdet.runtime.faults import RestartNeeded, describe, escalating_fatal_errors, examine
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.runtime.ranks import LostContact, Ranks
from pcdet.training.guard.loss_scale import LossScale
from pcdet.training.guard.micro_batches import MicroBatch
from pcdet.training.guard.recovery import GradientAccumulator
from pcdet.training.guard.reduction import GradientReducer, Reduction
from pcdet.training.guard.result import StepResult, StepSummary, uncommitted_result
from pcdet.training.guard.runner import LossFunction, MicroBatchRunner, detector_loss
from pcdet.training.guard.skips import SkipBudget, diagnose
from pcdet.training.guard.snapshot import Snapshot
from pcdet.training.guard.spike_meter import LevelMeter
from pcdet.training.guard.spikes import SpikeWatch
from pcdet.training.guard.status import RankStatus, StepTotals
from pcdet.training.guard.voxel_budget import VoxelBudget
from pcdet.training.guard.work import RankWork
from pcdet.training.optimizers import allocate_state
from pcdet.training.settings import GuardSettings
from pcdet.training.sync_norm import has_sync_batch_norm


class GuardedStep:
    """Forward, backward, clipping and the optimiser's update as one transaction, for any training loop.

    It gets through exhausted memory, NaNs, spikes and passing errors, and reports each as an `Incident`.
    `docs/guard.md` has the rules.

    Make it once the model is on its device, and do not wrap the model in DistributedDataParallel: if there is a
    process group, this class reduces the gradients, and every rank must call it equally often.

    Args:
        model: any module. Its parameters are float32 or float64, and on one device.
        optimizer: over the model's parameters.
        settings: the limits on micro-batches, skips and spikes. None takes the defaults.
        max_grad_norm: the gradient is scaled down to this L2 norm if it is larger. None does not clip.
        amp_dtype: `torch.float16` or `torch.bfloat16` for mixed precision. None keeps full precision.
        initial_loss_scale: where dynamic loss scaling starts. Only float16 uses it.
        loss_fn: takes the model and a micro-batch on the device, and returns the mean loss over its frames, alone or
            with a dict of terms to log. The default suits a model that returns what OpenPCDet's do.
        on_incident: called with each incident as it happens. By default that is logged as a warning.
        wants_to_stop: asked in every step. If it is true on any rank, `StepResult.stop_requested` is true on all.
        before_waiting: called before this rank waits for the others, so that a watchdog can tell that from a hang.

    Attributes:
        last_summary: figures of the latest step that are the same on every rank, for a watch on divergence.

    Raises:
        ConfigError: if the model has synchronised BatchNorm, and the settings ask for micro-batches.
        ValueError: if the parameters differ in type or device, or are in half precision.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        settings: GuardSettings | None = None,
        *,
        max_grad_norm: float | None = None,
        amp_dtype: torch.dtype | None = None,
        initial_loss_scale: float = 2.0**16,
        loss_fn: LossFunction = detector_loss,
        on_incident: Callable[[Incident], None] = log.warning,
        wants_to_stop: Callable[[], bool] = lambda: False,
        before_waiting: Callable[[], None] = lambda: None,
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._settings = settings or GuardSettings()
        self._max_grad_norm = max_grad_norm
        self._on_incident = on_incident
        self._wants_to_stop = wants_to_stop
        self._device = device_of(model)
        self._ranks = Ranks(before_waiting)

        # With collectives inside forward and backward, no rank can retry or split on its own.
        self._in_lockstep = has_sync_batch_norm(model)
        if self._in_lockstep and (self._settings.voxel_budget or self._settings.frames_per_pass):
            problem = "synchronised BatchNorm cannot split a batch"
            raise ConfigError(problem, fix="drop --sync_bn, or VOXEL_BUDGET and FRAMES_PER_PASS")
        for tensor in model.state_dict().values():
            self._ranks.broadcast(tensor)

        # What carries over from step to step
        self._loss_scale = LossScale()
        if amp_dtype == torch.float16:
            self._loss_scale = LossScale(initial_loss_scale, dynamic=True)
        self._voxel_budgets = [VoxelBudget()] * self._ranks.world_size
        self._skip_budget = SkipBudget(self._settings)
        self.last_summary = StepSummary(weight_sizes=[])

        # The stages
        self._parameters = list(model.parameters())
        self._snapshot = Snapshot(model, self._device)
        meter = LevelMeter(model, self._snapshot.buffers, self._device)
        self._spikes = SpikeWatch(meter, self._settings.spike_factor, max_grad_norm)
        self._reducer = GradientReducer(self._trainable(), self._snapshot.buffers, self._spikes, self._ranks)
        self._runner = MicroBatchRunner(model, loss_fn, amp_dtype, self._ranks, self._in_lockstep)
        self._accumulator = GradientAccumulator(self._runner, self._ranks.world_size)
        allocate_state(optimizer)

    def __call__(self, batch: Batch | None) -> StepResult:
        """Train on one batch.

        Args:
            batch: a dict with `batch_size`, best left on the host. It is not changed. None stands for a rank that
                has no frames in this step.

        Returns:
            Whether the weights moved, the losses, and what went wrong on the way.

        Raises:
            TrainingStopped: past the skip budget, or if another rank has met a bug.
            RestartNeeded: if the process can no longer be trusted. Save nothing after that.
            Exception: the model's own error, if that is a bug. The step has then left no trace.
        """
        with escalating_fatal_errors(self._device):  # a lost device fails the snapshot and its restoring too
            return self._step(batch, calls_off=False)

    def call_off(self) -> StepResult:
        """Take the place of a call, on a rank that cannot get its batch. Every rank then discards this step.

        Returns:
            A result that is not committed, and that requests a stop.
        """
        with escalating_fatal_errors(self._device):
            return self._step(None, calls_off=True)

    def _step(self, batch: Batch | None, calls_off: bool) -> StepResult:
        work = self._plan(batch)
        self._snapshot.take()
        try:
            reduction, loss_scale = self._accumulate_and_reduce(work, calls_off)
        except RestartNeeded:
            raise
        except BaseException:  # a bug, or Ctrl-C
            self._discard()
            raise

        # From here on every rank has the same numbers, and so takes the same branch.
        totals = StepTotals.over(reduction.statuses)
        if totals.is_called_off:
            self._discard()
            self.last_summary = StepSummary(reduction.weight_sizes, called_off=True)
            return uncommitted_result(work.incidents, stop_requested=True)

        overrun = self._skip_budget.spend(totals.trained_frames, totals.skipped_frames)
        if totals.trained_frames and not overrun:
            return self._commit(work, reduction, totals, loss_scale)

        self._discard()
        self.last_summary = StepSummary(reduction.weight_sizes, skipped_frames=totals.skipped_frames)
        self._report_if_rejected(work, reduction)
        if overrun:
            work.report(Cause.SKIP_BUDGET, Action.STOP, overrun, MicroBatch(frames=()))
            raise self.diagnosis(overrun)
        return uncommitted_result(work.incidents, totals.stop_requested)

    # Plan

    def _plan(self, batch: Batch | None) -> RankWork:
        """Zero the gradients, and cut the batch into micro-batches."""
        trainable = self._trainable()
        if not self._reducer.reduces_exactly(trainable):  # layers were frozen or thawed
            self._model.zero_grad()
            self._reducer = GradientReducer(trainable, self._snapshot.buffers, self._spikes, self._ranks)
        self._reducer.clear()

        work = RankWork(batch, self._settings, self._voxel_budgets[self._ranks.rank], self._record)
        if not self._runner.all_agree(bool(work.frames)) and work.frames:
            detail = "synchronised BatchNorm needs a frame on every rank"
            work.report(Cause.OTHER_RANK, Action.SKIP, detail)
            work.plan.micro_batches.clear()
        return work

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._parameters if parameter.requires_grad]

    # Accumulate and reduce

    def _accumulate_and_reduce(self, work: RankWork, calls_off: bool) -> tuple[Reduction, LossScale]:
        """Leave the summed gradients in the parameters. Also returns the loss scale that they carry."""
        loss_scale = self._loss_scale
        while True:
            self._accumulator.accumulate(work, loss_scale.value, discard=self._discard)
            reduction = self._reduce(work, loss_scale, calls_off)
            if any(status.met_bug for status in reduction.statuses):
                raise self._bug_of_any_rank(work)
            if reduction.is_finite or not loss_scale.can_shrink:
                return reduction, loss_scale
            # An overflow is routine in float16. It costs no batch: that runs again at half the scale.
            loss_scale = loss_scale.after_overflow()
            self._discard()

    def _reduce(self, work: RankWork, loss_scale: LossScale, calls_off: bool) -> Reduction:
        """The one point in a step where the ranks wait for each other. A failure here cannot be recovered from."""
        status = RankStatus.of(work, calls_off, self._wants_to_stop())
        to_mean = self._accumulator.factor_to_mean(len(work.frames), loss_scale.value)
        try:
            return self._reducer.reduce(status, to_mean, len(work.plan.micro_batches), self._skip_budget.in_a_row)
        except Exception as error:  # a GPU's errors surface at the next read, and so do NCCL's
            fault = examine(error, self._device)
            if self._ranks.world_size > 1 and fault.cause is Cause.UNKNOWN:  # this rank's device works
                if isinstance(error, LostContact):
                    raise
                raise LostContact(f"lost contact with the other ranks ({fault.detail})") from error
            work.report(fault.cause, Action.RESTART, fault.detail)
            raise RestartNeeded(fault.detail) from error

    def _bug_of_any_rank(self, work: RankWork) -> Exception:
        """The error to raise once some rank has met a bug: this rank's, or else one that quotes the other's."""
        if work.bug is not None:
            self._ranks.gather(describe(work.bug))
            return work.bug
        messages = self._ranks.gather("")
        rank = next(rank for rank, message in enumerate(messages) if message)
        return TrainingStopped(f"rank {rank} stopped: {messages[rank]}")

    # Commit or discard

    def _commit(self, work: RankWork, reduction: Reduction, totals: StepTotals, loss_scale: LossScale) -> StepResult:
        """Update the weights, and only then what the guard learns from a step."""
        self._report_if_rejected(work, reduction)  # the other ranks' frames still train
        to_mean = self._accumulator.factor_to_mean(totals.trained_frames, loss_scale.value)
        grad_norm = reduction.gradient_norm * to_mean
        self._update_weights(work, totals.trained_frames, to_mean * self._clipping_factor(grad_norm))

        budgets = [status.voxel_budget for status in reduction.statuses]
        learned_limit = any(new.is_below(old) for new, old in zip(budgets, self._voxel_budgets, strict=True))
        self._voxel_budgets = budgets
        if reduction.is_finite:
            self._loss_scale = loss_scale.after_step()
        levels = [level / totals.trained_frames for level in reduction.summed_levels]
        exposed_spike = self._remember_levels(work, levels)

        self.last_summary = StepSummary(
            reduction.weight_sizes, totals.mean_loss, totals.skipped_frames, exposed_spike=exposed_spike
        )
        return StepResult(
            committed=True,
            frames=totals.trained_frames,
            losses=work.losses,
            grad_norm=grad_norm,
            incidents=work.incidents,
            stop_requested=totals.stop_requested,
            learned_limit=learned_limit,
        )

    def _clipping_factor(self, grad_norm: float) -> float:
        if self._max_grad_norm is None:
            return 1.0
        return min(1.0, self._max_grad_norm / (grad_norm + 1e-6))

    def _update_weights(self, work: RankWork, trained_frames: int, gradient_factor: float) -> None:
        """The only part of a step that cannot be undone, so a failure in it needs a restart."""
        try:
            if gradient_factor != 1:
                self._reducer.gradients.mul_(gradient_factor)
            self._reducer.average_buffers(trained_frames)
            self._optimizer.step()
        except Exception as error:
            detail = f"the optimiser's update failed, and cannot be undone ({describe(error)})"
            work.report(examine(error, self._device).cause, Action.RESTART, detail)
            raise RestartNeeded(detail) from error

    def _remember_levels(self, work: RankWork, levels: list[float]) -> bool:
        """Hold later steps against this one. Returns whether it exposes an earlier step as a spike."""
        suspects = self._spikes.accept(levels, work.frame_ids(work.frames))
        if suspects is None:
            return False
        detail = (
            "one of the first steps was far beyond those that followed, so the statistics that it wrecked start anew"
        )
        work.record(Incident(Cause.SPIKE, Action.ROLL_BACK, suspects, detail=detail))
        return True

    def _discard(self) -> None:
        """Undo everything since the snapshot."""
        self._reducer.clear()
        self._snapshot.restore()

    # Incidents

    def _report_if_rejected(self, work: RankWork, reduction: Reduction) -> None:
        """Say why, if this rank finished backward and the reduction then left its gradient out."""
        status = reduction.statuses[self._ranks.rank]
        if status.is_sound or not work.frames:
            return
        work.losses = {}
        if status.is_finite:
            detail = self._spikes.describe(reduction.local_levels, reduction.local_usual_levels)
            work.report(Cause.SPIKE, Action.SKIP, detail)
        else:
            detail = "the loss is finite, but a gradient or a running statistic is not"
            work.report(Cause.NON_FINITE, Action.SKIP, detail)

    def _record(self, incident: Incident) -> None:
        if incident.action is Action.SKIP:
            self._skip_budget.recent_skips.append(incident)
        self._on_incident(incident)

    def diagnosis(self, reason: str) -> TrainingStopped:
        """Explain why a run ends for its skips. Every rank must ask, since the causes on all of them count.

        Args:
            reason: what was too much, such as "every step was skipped".

        Returns:
            The error to raise. It counts the recent skips by cause, and has advice for the commonest.
        """
        skips: list[Incident] = []
        for skips_of_rank in self._ranks.gather(self._skip_budget.recent_skips):
            skips.extend(skips_of_rank)
        return diagnose(reason, skips)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """What the guard has learned, to be saved with a checkpoint.

        Returns:
            Plain values only: the loss scale, each rank's voxel budget, and the recent steps' levels.
        """
        state: dict[str, Any] = {}
        if self._loss_scale.dynamic:
            state["loss_scale"] = self._loss_scale.value
            state["steady_steps"] = self._loss_scale.steady_steps
        state["limits"] = [list(budget) for budget in self._voxel_budgets]
        state["spikes"] = self._spikes.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint. The skip budget starts anew.

        Args:
            state: from `state_dict`, on any number of ranks. Any entry may be missing.
        """
        self._skip_budget = SkipBudget(self._settings)
        self._spikes.load_state_dict(state.get("spikes", {}))
        if self._loss_scale.dynamic and "loss_scale" in state:
            self._loss_scale = LossScale(state["loss_scale"], state["steady_steps"], dynamic=True)
        budgets = state.get("limits")
        if budgets and self._settings.learn_budget and not self._in_lockstep:
            ranks = range(self._ranks.world_size)
            self._voxel_budgets = [VoxelBudget(*budgets[rank % len(budgets)]) for rank in ranks]
