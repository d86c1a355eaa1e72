"""The training loop."""

import statistics
from contextlib import closing
from typing import NoReturn

from pcdet.console import ProgressBar, log
from pcdet.datasets.loading.frame_dataset import FrameDataset, LoadedBatch, Request
from pcdet.models import Detector, load_weights
from pcdet.ops.device_health import check_device
from pcdet.runtime.devices import amp_dtype, device_of, seed_everything
from pcdet.runtime.faults import RestartNeeded, examine
from pcdet.runtime.incidents import Incident
from pcdet.runtime.ranks import Ranks
from pcdet.training.checkpointing.checkpointer import Checkpointer
from pcdet.training.checkpointing.rollback import Rollback
from pcdet.training.checkpointing.run_state import RunState
from pcdet.training.diagnostics.announcements import announce_nothing_to_train, announce_training
from pcdet.training.diagnostics.heartbeat import Progress
from pcdet.training.diagnostics.incident_recorder import IncidentRecorder
from pcdet.training.diagnostics.tensorboard_logger import TensorBoardLogger
from pcdet.training.feed import LostFrames, ValidationFeed, WatchedFeed, failed_loads
from pcdet.training.guard.reduction import read_weight_sizes
from pcdet.training.guard.skips import TooManySkips
from pcdet.training.guard.step import GuardedStep, StepResult
from pcdet.training.interruption import Interruption
from pcdet.training.optimizers import apply_schedule, build_optimizer
from pcdet.training.options import RunOptions
from pcdet.training.settings import Optimization
from pcdet.training.step_schedule import StepSchedule
from pcdet.training.validation import Validation

_SMOOTHED_STEPS = 20  # for the loss beside the progress bar


class _WentBack(Exception):
    """The state is an earlier one again, so the batches that were loaded ahead are the wrong ones."""


class Trainer:
    """Every rank runs this. Making it resumes the run, if there is one."""

    def __init__(
        self,
        model: Detector,
        samples: FrameDataset,
        validation: Validation | None,
        settings: Optimization,
        options: RunOptions,
        evidence: IncidentRecorder,
    ) -> None:
        self.model = model
        self.samples = samples
        self.validation = validation
        self.settings = settings
        self.options = options
        self.evidence = evidence
        self.device = device_of(model)
        self.ranks = Ranks(evidence.heartbeat.waiting)
        self.epochs = StepSchedule(
            settings.num_epochs, len(samples), settings.batch_size_per_gpu, self.ranks.world_size
        )
        self.interruption = Interruption(ends_process=options.supervised)
        self.step = 0  # the next one
        self._failed_loads: list[Incident] = []  # this rank's, in the step at hand
        self._lost_frames = LostFrames(len(samples.source))

        self.optimizer = build_optimizer(model, settings)
        self.guard = GuardedStep(
            model,
            self.optimizer,
            settings.guard,
            max_grad_norm=settings.grad_norm_clip,
            amp_dtype=amp_dtype(self.device, settings.amp_dtype) if settings.use_amp else None,
            initial_loss_scale=settings.loss_scale_fp16,
            on_incident=evidence.record,
            wants_to_stop=self._has_news,
            before_waiting=self._before_meeting,
        )
        self.state = RunState(model, self.optimizer, self.guard, self.epochs, evidence.facts)
        self.saver = Checkpointer(self.state, options, evidence, self.ranks)
        self.rollback = Rollback(self.state, self.saver, samples, settings.lr)
        if not self.saver.resume() and options.pretrained:
            load_weights(model, options.pretrained, partial=True)
        self.saver.begin()
        self.step = self.state.resume_step
        self.board = TensorBoardLogger(options.output / "tensorboard" if self.ranks.is_main else None, self.step)

    def run(self) -> None:
        was_finished = self.step >= self.epochs.steps
        if not was_finished:
            announce_training(self.model, self.samples.source, self.epochs, self.options)
        with self.interruption, closing(self.board):
            try:
                self._validate_if_due(again=was_finished)
                self._train_to_the_end()
            except RestartNeeded:
                raise
            except Exception as error:
                if (fault := examine(error, self.device)).needs_new_process:
                    raise RestartNeeded(fault.detail) from error
                self.saver.save_progress()
                self.saver.announce()
                raise
            self.saver.finish()
            self.saver.announce()
        if was_finished and self.ranks.is_main and self.saver.saved_path and not self.options.restarted:
            announce_nothing_to_train(self.saver.saved_path, self.options)

    def _train_to_the_end(self) -> None:
        while self.step < self.epochs.steps:
            try:
                self._train_onwards()
            except _WentBack:
                self.step = self.state.resume_step
                self.board.go_back(self.step)

    def _train_onwards(self) -> None:
        steps = self.epochs.steps
        losses: list[float] = []  # of the epoch
        feed = WatchedFeed(self.evidence, self.interruption, self.settings.guard.hang_timeout)
        batches = feed.open(self.samples, map(self._request, range(self.step, steps)), self.options.workers)
        with closing(batches), ProgressBar("step", steps, self.step, self.options.steps_between_lines) as progress:
            while self.step < steps:
                request = self._request(self.step)
                frames = self.samples.frames(request)
                self.evidence.set_context(Progress(self.step, request.epoch, request.positions, frames))
                result = self._train_step(feed.next(batches, frames))
                is_interrupted = self._settle_step(result)

                losses += [result.losses["loss"]] if result.losses else []
                recent = f"  loss {statistics.fmean(losses[-_SMOOTHED_STEPS:]):.3f}" if losses else ""
                progress.advance(f"epoch {request.epoch + 1}/{self.epochs.count}{recent}")
                ends_epoch = self.epochs.place(self.step)[1] == 0
                if ends_epoch:
                    self._finish_epoch(request.epoch + 1, losses)
                    losses = []
                if is_interrupted and self.step < steps:
                    self._stop()
                if result.learned_limit or self.saver.is_late:
                    self.saver.save_progress()
                if ends_epoch:
                    self._validate_if_due(again=True)

    def _request(self, step: int) -> Request:
        request = self.epochs.request(step, self.ranks.rank, self.evidence.quarantine.frames_at(step))
        if step in (self.state.passed_over or ()):
            return request._replace(positions=())
        return request

    def _train_step(self, loaded: LoadedBatch | None) -> StepResult:
        """`loaded` is None if a signal has ended the wait for it."""
        if loaded is None:
            self.guard.call_off()
            self._stop()
        for incident in loaded.incidents:
            self.evidence.record(incident)
        self._failed_loads = failed_loads(loaded)
        batch = loaded.batch or {}
        frames = batch.get("frame_id", [])
        voxels = len(batch.get("voxel_coords", ()))
        self.evidence.set_context(Progress(self.step, loaded.request.epoch, loaded.positions, frames, voxels))
        lr = apply_schedule(self.optimizer, self.settings, self.step, self.epochs.steps_per_epoch)
        seed_everything(self.options.seed, self.step, self.ranks.rank)  # so a checkpoint needs no generator state
        if not self.model.training:
            self.model.train()

        try:
            result = self.guard(loaded.batch)
        except TooManySkips as error:
            self._blame_skips(error)
        if self.guard.readings.called_off:  # by another rank
            self._stop()
        values = {f"train/{name}": value for name, value in result.losses.items()} | {"meta_data/learning_rate": lr}
        if result.grad_norm is not None:
            values["train/grad_norm"] = result.grad_norm
        if result.incidents or loaded.incidents:
            values |= self.evidence.counters()
        self.board.add(values, self.step + 1)
        return result

    def _settle_step(self, result: StepResult) -> bool:
        """Move on to the next step, or back to a healthy one. Returns whether a signal has reached any rank."""
        readings = self.guard.readings
        is_interrupted, failures = self._gather_news() if result.stop_requested else (False, [])
        self.state.count_step(self.step, readings, lost_frames=bool(failures))
        self.step += 1
        if result.committed:
            self.model.global_step += 1
            self.saver.save_held_epochs()
        self.evidence.incidents.flush()
        self._lost_frames.add(failures)

        if self._has_diverged(result):
            self.rollback.after_divergence()
            raise _WentBack
        if readings.exposed_spike and self.rollback.after_early_spike():
            raise _WentBack
        return is_interrupted

    def _has_diverged(self, result: StepResult) -> bool:
        """After the last step there are no more skips to wait for, and no later step to look at its update."""
        divergence = self.state.divergence
        if self.step < self.epochs.steps:
            return divergence.has_diverged
        if result.committed:
            sizes = read_weight_sizes([parameter for parameter in self.model.parameters() if parameter.requires_grad])
            divergence.observe(self.step - 1, self.ranks.gather(sizes)[0], None)
        ends_in_skips = self.state.resume_step < self.step
        return divergence.has_diverged or (ends_in_skips and divergence.has_grown)

    def _has_news(self) -> bool:
        """The step's one reduction carries this flag. Only if it is set do the ranks talk any further."""
        return self.interruption.requested or bool(self._failed_loads)

    def _gather_news(self) -> tuple[bool, list[Incident]]:
        news = self.ranks.gather((self.interruption.requested, self._failed_loads))
        is_interrupted = any(requested for requested, _ in news)
        return is_interrupted, [failure for _, failures in news for failure in failures]

    def _before_meeting(self) -> None:
        if self.step in self.evidence.quarantine.unexplained_steps:
            check_device(self.device)  # so that a late error strikes its own rank before it reaches the others
        self.evidence.heartbeat.waiting()

    def _blame_skips(self, error: TooManySkips) -> NoReturn:
        """On the weights if they have grown, and otherwise on what the error says."""
        divergence = self.state.divergence
        divergence.observe(self.step, self.guard.readings.weight_sizes, None)
        if divergence.has_grown:
            self.rollback.after_divergence()
            raise _WentBack
        if divergence.healthy_step is None and self.state.trained_steps:
            advice = "No step has trained from this checkpoint: if it had diverged, give an earlier one with --ckpt"
            error.fix = f"{error.fix}. {advice}"
        raise error

    def _finish_epoch(self, epoch: int, losses: list[float]) -> None:
        if self.step == self.epochs.steps:
            self._check_ending()
        mean = f"mean loss {statistics.fmean(losses):.4f}" if losses else "no step trained"
        log.info(f"Epoch {epoch}/{self.epochs.count}: {mean}")
        self.board.add(self.evidence.counters(), self.step)
        self.saver.save_epoch(self.step)

    def _check_ending(self) -> None:
        """A run can reach its end within the skip budget, and so can one whose scans have vanished."""
        untrained = len(set(range(self.state.resume_step, self.step)).difference(self.state.passed_over or ()))
        allowed = self.settings.guard.max_skips_in_a_row
        if not self.state.trained_steps:
            raise self.guard.diagnosis("every step was skipped")
        if untrained > allowed:
            raise self.guard.diagnosis(f"the last {untrained} steps trained nothing (MAX_SKIPS_IN_A_ROW is {allowed})")
        if untrained and self.ranks.is_main:
            steps = "step was" if untrained == 1 else f"{untrained} steps were"
            log.warning(f"The last {steps} skipped. The same command makes up for that once the cause is fixed.")

    def _validate_if_due(self, again: bool) -> None:
        """Without `again`, only if a death cut it short."""
        epoch, position = self.epochs.place(self.step)
        if not self.validation or position or not self.state.trained_steps:
            return
        if not self.ranks.gather(self.validation.is_due(epoch, again))[0]:
            return
        if self.validation.is_given_up(epoch, self.step):
            return
        self.saver.save_progress()
        feed = ValidationFeed(self.evidence, self.interruption, self.settings.guard.hang_timeout, self.step)
        if not self.validation.run(epoch, self.step, feed, self.ranks, self.board):
            self._stop()

    def _stop(self) -> NoReturn:
        self.saver.save_progress()
        self.saver.announce()
        self.ranks.gather(None)  # a launcher ends the other ranks when one exits
        saved_step = self.saver.saved_step
        onward = "there" if saved_step == self.step else f"step {saved_step}"
        log.info(f"Stopped after {self.step} of {self.epochs.steps} steps. The same command goes on from {onward}.")
        raise self.interruption.exception()
