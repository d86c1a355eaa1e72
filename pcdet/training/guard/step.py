"""A training step as a transaction: it commits whole, or leaves no trace."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from pcdet.console import log
from pcdet.errors import ConfigError, TrainingStopped
from pcdet.models import Batch
from pcdet.models.batch_parts import frame_names, frame_sizes, without_empty_voxels
from pcdet.runtime.devices import free_memory
from pcdet.runtime.faults import Fault, RestartNeeded, describe, examine
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.runtime.ranks import LostContact, Ranks
from pcdet.training.guard.loss_scale import LossScale
from pcdet.training.guard.micro_batches import MicroBatch, MicroBatchPlan
from pcdet.training.guard.reduction import GradientReducer, Minutes, RankStatus
from pcdet.training.guard.runner import LossFunction, MicroBatchRunner, detector_loss
from pcdet.training.guard.skips import WINDOW, SkipBudget, diagnose
from pcdet.training.guard.snapshot import Snapshot
from pcdet.training.guard.spikes import LevelMeter, SpikeWatch
from pcdet.training.guard.voxel_budget import VoxelBudget
from pcdet.training.optimizers import allocate_state
from pcdet.training.settings import GuardSettings
from pcdet.training.sync_norm import SyncBatchNorm


@dataclass(frozen=True)
class StepResult:
    committed: bool  # whether the weights moved; the same on every rank
    frames: int  # that were trained on, over all ranks
    losses: dict[str, float]  # this rank's `loss` and its terms; empty if it added nothing
    grad_norm: float | None  # before clipping
    incidents: list[Incident]  # this rank's
    stop_requested: bool  # by any rank
    learned_limit: bool = False  # a good moment for a checkpoint


class Readings(NamedTuple):
    """What the trainer needs to know about the latest step, beyond its result. The same on every rank."""

    weight_sizes: list[float]  # before the update
    loss: float | None = None  # the mean over all trained frames; None unless the step committed
    skipped_frames: int = 0
    called_off: bool = False
    exposed_spike: bool = False  # one of the first steps, which has committed, turned out to be one


@dataclass
class _Work:
    """One rank's share of one step."""

    batch: Batch
    ladder: MicroBatchPlan
    offered: int = 0  # frames with voxels
    losses: dict[str, float] = field(default_factory=dict)
    incidents: list[Incident] = field(default_factory=list)
    bug: Exception | None = None
    abstains: bool = False

    @property
    def frames(self) -> list[int]:
        return sorted(frame for part in self.ladder.passes for frame in part.frames)


class GuardedStep:
    """Forward, backward, clipping and the optimiser's update, for any loop. `docs/guard.md` has the rules.

    Make it once the model is on its device, and do not wrap the model in DistributedDataParallel: if there is a
    process group, this class reduces the gradients, and every rank must call it equally often.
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
        self._model, self._optimizer, self._settings = model, optimizer, settings or GuardSettings()
        self._max_grad_norm, self._on_incident, self._wants_to_stop = max_grad_norm, on_incident, wants_to_stop
        self._device, self._ranks = next(model.parameters()).device, Ranks(before_waiting)
        self._runner = MicroBatchRunner(model, self._device, loss_fn, amp_dtype)
        self._scale = LossScale(initial_loss_scale, dynamic=True) if amp_dtype == torch.float16 else LossScale()
        self._limits = [VoxelBudget()] * self._ranks.world_size
        self._skips = SkipBudget(self._settings)
        self._recent_skips = deque[Incident](maxlen=WINDOW)

        # With collectives inside forward and backward, no rank can retry or split on its own.
        self._in_lockstep = any(isinstance(module, SyncBatchNorm | nn.SyncBatchNorm) for module in model.modules())
        if self._in_lockstep:
            if self._settings.voxel_budget or self._settings.frames_per_pass:
                problem = "synchronised BatchNorm cannot split a batch"
                raise ConfigError(problem, fix="drop --sync_bn, or VOXEL_BUDGET and FRAMES_PER_PASS")
            self._runner.all_agree = self._all_agree
        for tensor in model.state_dict().values():
            self._ranks.broadcast(tensor)
        self._parameters = list(model.parameters())
        self._snapshot = Snapshot(model, self._device)
        meter = LevelMeter(model, self._snapshot.buffers, self._device)
        self._spikes = SpikeWatch(meter, self._settings.spike_factor, max_grad_norm)
        self._meeting = GradientReducer(self._trainable(), self._snapshot.buffers, self._spikes, self._ranks)
        self.readings = Readings([])
        allocate_state(optimizer)

    def __call__(self, batch: Batch | None) -> StepResult:
        """Train on `batch`, best left on the host. None stands for a rank that has no frames in this step.

        Raises the model's own error for a bug, `TrainingStopped` past the skip budget, and `RestartNeeded` when
        the process can no longer be trusted.
        """
        return self._step(batch, abstains=False)

    def call_off(self) -> StepResult:
        """In place of a call, on a rank that cannot get its batch: every rank discards this step."""
        return self._step(None, abstains=True)

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, the limits that each rank has learned, and the recent steps' levels. Plain values only."""
        scale = (
            {"loss_scale": self._scale.value, "steady_steps": self._scale.steady_steps} if self._scale.dynamic else {}
        )
        return scale | {"limits": [list(limits) for limits in self._limits], "spikes": self._spikes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The skip budget starts anew."""
        self._skips = SkipBudget(self._settings)
        self._recent_skips.clear()
        self._spikes.load_state_dict(state.get("spikes", {}))
        if self._scale.dynamic and "loss_scale" in state:
            self._scale = LossScale(state["loss_scale"], state["steady_steps"], dynamic=True)
        if self._settings.learn_budget and not self._in_lockstep and (stored := state.get("limits")):
            self._limits = [VoxelBudget(*stored[rank % len(stored)]) for rank in range(self._ranks.world_size)]

    def _step(self, batch: Batch | None, abstains: bool) -> StepResult:
        try:
            return self._transact(self._plan(batch, abstains))
        except RestartNeeded:
            raise
        except Exception as error:  # a lost device fails the snapshot and the rollback too
            if (fault := examine(error, self._device)).needs_new_process:
                raise RestartNeeded(fault.detail) from error
            raise

    def _transact(self, work: _Work) -> StepResult:
        self._snapshot.take()
        scale = self._scale
        try:
            while True:
                self._accumulate(work, scale.value)
                minutes = self._meet(work, scale.value)
                if any(report.failed for report in minutes.reports):
                    raise self._shared_bug(work)
                if all(report.finite for report in minutes.reports) or not scale.can_shrink:
                    break
                scale = scale.after_overflow()  # routine in float16: the batch runs again
                self._discard()
        except RestartNeeded:
            raise
        except BaseException:
            self._discard()
            raise
        if any(report.abstains for report in minutes.reports):
            self._discard()
            self.readings = Readings(minutes.weight_sizes, called_off=True)
            return StepResult(False, 0, {}, None, work.incidents, stop_requested=True)
        return self._conclude(work, minutes, scale)

    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._parameters if parameter.requires_grad]

    def _plan(self, batch: Batch | None, abstains: bool) -> _Work:
        if list(map(id, trainable := self._trainable())) != list(map(id, self._meeting.parameters)):
            self._model.zero_grad()  # layers were frozen or thawed
            self._meeting = GradientReducer(trainable, self._snapshot.buffers, self._spikes, self._ranks)
        self._meeting.clear()
        batch = without_empty_voxels(batch or {"batch_size": 0})
        sizes = frame_sizes(batch)
        work = _Work(batch, MicroBatchPlan(sizes, self._settings, self._limits[self._ranks.rank]), abstains=abstains)
        work.offered = len(work.frames)
        for frame in (frame for frame, size in enumerate(sizes) if size == 0):
            self._report(work, Cause.NO_VOXELS, Action.LEAVE_OUT, MicroBatch((frame,)))
        if len(work.ladder.passes) > 1 and sum(sizes) > work.ladder.budget:
            detail = f"{len(work.ladder.passes)} passes for a budget of {work.ladder.budget:,.0f} voxels"
            self._report(work, Cause.OVER_BUDGET, Action.SPLIT, MicroBatch(tuple(work.frames)), detail)
        if self._in_lockstep and not self._all_agree(work.offered > 0) and work.offered:
            detail = "synchronised BatchNorm needs a frame on every rank"
            self._report(work, Cause.OTHER_RANK, Action.SKIP, work.ladder.passes.pop(), detail)
        return work

    def _accumulate(self, work: _Work, scale: float) -> None:
        """Attempt the passes until all succeed. After a failure all start again, since it leaves partial gradients."""
        while (failure := self._attempt(work, scale)) is not None:
            part, fault = failure
            cause, detail = fault
            if fault.needs_new_process or (self._in_lockstep and cause is not Cause.NON_FINITE):
                self._give_up(work, part, fault)
            self._discard()
            if cause is Cause.BUG:
                work.ladder.passes.clear()
                self._report(work, cause, Action.STOP, part, detail)
                return
            if cause is Cause.OUT_OF_MEMORY:
                free_memory(self._device)
            self._report(work, cause, work.ladder.recover(part, cause), part, detail)

    def _attempt(self, work: _Work, scale: float) -> tuple[MicroBatch, Fault] | None:
        """Returns what failed, and not the exception: its traceback would keep the activations alive."""
        frames, totals = len(work.frames), Counter[str]()
        batch = self._runner.with_normalisers(work.batch, work.ladder.passes)
        for part in work.ladder.passes:
            try:
                values = self._runner.run(batch, part, scale * len(part.frames) / self._divisor(frames))
            except RestartNeeded:
                raise
            except Exception as error:
                fault = examine(error, self._device)
                work.bug = error if fault.cause is Cause.BUG else None
                return part, fault
            totals.update({name: value * len(part.frames) / frames for name, value in values.items()})
        work.losses = dict(totals)
        return None

    def _divisor(self, frames: int) -> int:
        """Alone, a rank knows the step's frames before backward. Several sum theirs, and divide afterwards."""
        return frames if self._ranks.world_size == 1 else 1

    def _give_up(self, work: _Work, part: MicroBatch, fault: Fault) -> NoReturn:
        """With the process broken, or a collective half done, there is no way to meet the other ranks."""
        if work.bug is not None:
            self._report(work, fault.cause, Action.STOP, part, fault.detail)
            raise work.bug
        self._report(work, fault.cause, Action.RESTART, part, fault.detail)
        raise RestartNeeded(fault.detail)

    def _meet(self, work: _Work, scale: float) -> Minutes:
        trained = len(work.frames)
        limits = work.ladder.learned() if trained == work.offered else self._limits[self._ranks.rank]
        status = (bool(work.bug), work.abstains, self._wants_to_stop())
        report = RankStatus(trained, work.offered - trained, work.losses.get("loss", 0), *status, *limits)
        unscaling = self._divisor(trained) / max(1, trained) / scale
        try:
            return self._meeting.reduce(report, unscaling, len(work.ladder.passes), self._skips.in_a_row)
        except Exception as error:  # a GPU's errors surface at the next read, and so do NCCL's
            fault = examine(error, self._device)
            if self._ranks.world_size > 1 and fault.cause is Cause.UNKNOWN:  # this rank's device works
                if isinstance(error, LostContact):
                    raise
                raise LostContact(f"lost contact with the other ranks ({fault.detail})") from error
            self._report(work, fault.cause, Action.RESTART, MicroBatch(tuple(work.frames)), fault.detail)
            raise RestartNeeded(fault.detail) from error

    def _shared_bug(self, work: _Work) -> Exception:
        messages = self._ranks.gather(describe(work.bug) if work.bug else "")
        rank = next(rank for rank, message in enumerate(messages) if message)
        return work.bug or TrainingStopped(f"rank {rank} stopped: {messages[rank]}")

    def _conclude(self, work: _Work, minutes: Minutes, scale: LossScale) -> StepResult:
        reports = minutes.reports
        trained = int(sum(report.trained for report in reports if report.is_sound))
        skipped = int(sum(report.trained + report.skipped for report in reports)) - trained
        stop = any(report.wants_to_stop for report in reports)
        self.readings = Readings(minutes.weight_sizes, skipped_frames=skipped)
        overrun = self._skips.spend(trained, skipped)
        if overrun or not trained:
            self._discard()
        if work.frames and not reports[self._ranks.rank].is_sound:
            self._report_unsound(work, minutes)
        if overrun:
            self._report(work, Cause.SKIP_BUDGET, Action.STOP, MicroBatch(()), overrun)
            raise self.diagnosis(overrun)
        if not trained:
            return StepResult(False, 0, {}, None, work.incidents, stop)

        factor = self._divisor(trained) / trained / scale.value
        norm = minutes.gradient_norm * factor
        self._update(work, trained, factor, norm)
        limits = [
            VoxelBudget(report.split_above, report.recompute_above, report.proven, report.age) for report in reports
        ]
        learned = any(map(VoxelBudget.is_below, limits, self._limits))
        self._limits = limits
        if all(report.finite for report in reports):
            self._scale = scale.after_step()
        loss = sum(report.loss * report.trained for report in reports if report.is_sound) / trained
        exposed = self._remember_levels(work, [level / trained for level in minutes.summed_levels])
        self.readings = Readings(minutes.weight_sizes, loss, skipped, exposed_spike=exposed)
        return StepResult(True, trained, work.losses, norm, work.incidents, stop, learned)

    def diagnosis(self, reason: str) -> TrainingStopped:
        """The error that ends a run for its skips, with the causes on all ranks. Every rank must ask."""
        return diagnose(reason, [skip for skips in self._ranks.gather(self._recent_skips) for skip in skips])

    def _report_unsound(self, work: _Work, minutes: Minutes) -> None:
        work.losses = {}
        if minutes.reports[self._ranks.rank].finite:
            cause = Cause.SPIKE
            detail = self._spikes.describe(minutes.own_levels, minutes.own_usual_levels)
        else:
            cause = Cause.NON_FINITE
            detail = "the loss is finite, but a gradient or a running statistic is not"
        self._report(work, cause, Action.SKIP, MicroBatch(tuple(work.frames)), detail)

    def _remember_levels(self, work: _Work, levels: list[float]) -> bool:
        """Returns whether they expose an earlier step as a spike."""
        names = frame_names(work.batch)
        suspects = self._spikes.accept(levels, [names[frame] for frame in work.frames])
        if suspects is None:
            return False
        detail = (
            "one of the first steps was far beyond those that followed, so the statistics that it wrecked start anew"
        )
        work.incidents.append(Incident(Cause.SPIKE, Action.ROLL_BACK, suspects, detail=detail))
        self._on_incident(work.incidents[-1])
        return True

    def _update(self, work: _Work, frames: int, factor: float, norm: float) -> None:
        if self._max_grad_norm is not None:
            factor *= min(1.0, self._max_grad_norm / (norm + 1e-6))
        try:
            if factor != 1:
                self._meeting.gradients.mul_(factor)
            self._meeting.average_buffers(frames)
            self._optimizer.step()
        except Exception as error:
            detail = f"the optimiser's update failed, and cannot be undone ({describe(error)})"
            self._report(
                work, examine(error, self._device).cause, Action.RESTART, MicroBatch(tuple(work.frames)), detail
            )
            raise RestartNeeded(detail) from error

    def _discard(self) -> None:
        self._meeting.clear()
        self._snapshot.restore()

    def _all_agree(self, agreed: bool) -> bool:
        objections = torch.tensor([float(not agreed)]).to(self._device)
        self._ranks.all_reduce(objections)
        return not objections.item()

    def _report(self, work: _Work, cause: Cause, action: Action, part: MicroBatch, detail: str = "") -> None:
        names = frame_names(work.batch)
        if action is Action.THIN:
            detail = f"keeping {max(part.share / 2, self._settings.thinnest_share):.0%} of the frame's voxels; {detail}"
        incident = Incident(cause, action, [names[frame] for frame in part.frames], work.ladder.voxels(part), detail)
        work.incidents.append(incident)
        if action is Action.SKIP:
            self._recent_skips.append(incident)
        self._on_incident(incident)
