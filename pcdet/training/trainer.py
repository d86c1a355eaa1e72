"""The training loop. `Trainer._train_onwards` is the loop itself, and the methods below it are its steps, in order."""

import statistics
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple, NoReturn

from pcdet.console import ProgressBar, log
from pcdet.datasets.loading.frame_dataset import FrameDataset, LoadedBatch, Request
from pcdet.models import Detector
from pcdet.ops.device_health import check_device
from pcdet.runtime.devices import device_of, seed_everything
from pcdet.runtime.faults import RestartNeeded, escalating_fatal_errors
from pcdet.runtime.incidents import Incident
from pcdet.runtime.ranks import Ranks
from pcdet.training.checkpointing.checkpointer import Checkpointer
from pcdet.training.checkpointing.rollback import Rollback
from pcdet.training.checkpointing.run_state import RunState
from pcdet.training.diagnostics.announcements import (
    announce_nothing_to_train,
    announce_skipped_ending,
    announce_stop,
    announce_training,
)
from pcdet.training.diagnostics.heartbeat import Progress
from pcdet.training.diagnostics.incident_recorder import IncidentRecorder
from pcdet.training.diagnostics.tensorboard_logger import TensorBoardLogger
from pcdet.training.feed import LostFrames, ValidationFeed, WatchedFeed, failed_loads
from pcdet.training.first_weights import load_first_weights, pretrained_file
from pcdet.training.guard.result import StepResult
from pcdet.training.guard.skips import TooManySkips
from pcdet.training.guard.step import GuardedStep
from pcdet.training.guard.weight_sizes import read_weight_sizes
from pcdet.training.interruption import Interruption
from pcdet.training.optimizers import apply_schedule, build_optimizer
from pcdet.training.options import RunOptions
from pcdet.training.settings import OptimizationSettings
from pcdet.training.step_schedule import StepSchedule
from pcdet.training.validation import Validator

_SMOOTHED_STEPS = 20  # for the loss beside the progress bar


class _RolledBack(Exception):
    """The state is an earlier one again, so the batches that were loaded ahead are the wrong ones."""


class _RankEvents(NamedTuple):
    """What has happened to any rank outside its guarded step, and concerns them all."""

    is_interrupted: bool
    failed_loads: list[Incident]


class Trainer:
    """Trains a detector from its checkpoint, or from the start, to the last epoch. Every rank runs one.

    Making it resumes the run, if there is one.

    Args:
        model: on its device.
        dataset: the training frames.
        validator: None for a run without validation.
        settings: the OPTIMIZATION block.
        options: what the command line adds to it.
        recorder: takes the incidents, and knows the batch at hand.

    Attributes:
        step: the next one to run, counted from 0 across epochs. Skipped steps count too.
    """

    def __init__(
        self,
        model: Detector,
        dataset: FrameDataset,
        validator: Validator | None,
        settings: OptimizationSettings,
        options: RunOptions,
        recorder: IncidentRecorder,
    ) -> None:
        self.model = model
        self.dataset = dataset
        self.validator = validator
        self.settings = settings
        self.options = options
        self.recorder = recorder
        self.device = device_of(model)
        self.ranks = Ranks(recorder.heartbeat.waiting)
        self.schedule = StepSchedule(
            settings.num_epochs, len(dataset), settings.batch_size_per_gpu, self.ranks.world_size
        )
        self.interruption = Interruption(ends_process=options.supervised)
        self.step = 0
        self._failed_loads: list[Incident] = []  # this rank's, in the step at hand
        self._lost_frames = LostFrames(len(dataset.source))

        self.optimizer = build_optimizer(model, settings)
        self.guard = GuardedStep(
            model,
            self.optimizer,
            settings.guard,
            max_grad_norm=settings.grad_norm_clip,
            amp_dtype=settings.autocast_dtype(self.device),
            initial_loss_scale=settings.loss_scale_fp16,
            on_incident=recorder.record,
            wants_to_stop=self._has_events,
            before_waiting=self._before_waiting,
        )

        self.state = RunState(model, self.optimizer, self.guard, self.schedule, recorder.facts)
        self.checkpointer = Checkpointer(self.state, options, recorder, self.ranks)
        self.rollback = Rollback(self.state, self.checkpointer, dataset, settings.lr)
        has_resumed = self.checkpointer.resume()
        if not has_resumed:
            load_first_weights(model, options.pretrained or pretrained_file(model.settings.pretrained))
        self.checkpointer.begin()
        self.step = self.state.resume_step

        tensorboard_folder = None
        if self.ranks.is_main:
            tensorboard_folder = options.output / "tensorboard"
        self.tensorboard = TensorBoardLogger(tensorboard_folder, self.step)

    def run(self) -> None:
        """Train to the end.

        Raises:
            Interrupted: after Ctrl-C or SIGTERM, with the progress saved.
            RestartNeeded: if the process can no longer be trusted, with nothing saved.
            Exception: any other error, with the progress saved up to the last good step.
        """
        was_finished = self._is_finished
        if not was_finished:
            announce_training(self.model, self.dataset.source, self.schedule, self.options)
        with self.interruption, closing(self.tensorboard):
            try:
                with escalating_fatal_errors(self.device):
                    self._validate_if_due(even_if_done=was_finished)  # a death may have cut one short
                    self._train_to_the_end()
            except RestartNeeded:
                raise
            except Exception:
                self.checkpointer.save_progress()
                self.checkpointer.announce()
                raise
            self.checkpointer.finish()
            self.checkpointer.announce()

        saved_path = self.checkpointer.saved_path
        if was_finished and self.ranks.is_main and saved_path and not self.options.restarted:
            announce_nothing_to_train(saved_path, self.options)

    @property
    def _is_finished(self) -> bool:
        return self.step >= self.schedule.total_steps

    def _train_to_the_end(self) -> None:
        while not self._is_finished:
            try:
                self._train_onwards()
            except _RolledBack:
                self.step = self.state.resume_step
                self.tensorboard.go_back(self.step)

    def _train_onwards(self) -> None:
        """From `step` to the last one, with one loader that runs on across epochs."""
        total_steps = self.schedule.total_steps
        feed = WatchedFeed(self.recorder, self.interruption, self.settings.guard.hang_timeout)
        requests = map(self._request, range(self.step, total_steps))
        batches = feed.open(self.model, self.dataset, requests, self.options.workers)
        epoch_losses: list[float] = []

        with closing(batches), ProgressBar("step", total_steps, self.step, self.options.steps_between_lines) as bar:
            while not self._is_finished:
                loaded = self._load_batch(feed, batches)
                result = self._train_step(loaded)
                events = self._gather_events(result)
                self._count_step(result, events)
                self._roll_back_if_unhealthy(result)

                epoch = loaded.request.epoch + 1
                if result.losses:
                    epoch_losses.append(result.losses["loss"])
                bar.advance(self._describe_progress(epoch, epoch_losses))

                ends_epoch = self.step % self.schedule.steps_per_epoch == 0
                if ends_epoch:
                    self._finish_epoch(epoch, epoch_losses)
                    epoch_losses = []
                if events.is_interrupted and not self._is_finished:
                    self._stop()
                if result.learned_limit or self.checkpointer.is_save_due:
                    self.checkpointer.save_progress()
                if ends_epoch:
                    self._validate_if_due(even_if_done=True)

    # Loading

    def _request(self, step: int) -> Request:
        """This rank's frames at `step`, less those that have killed the process, or led to a divergence."""
        request = self.schedule.request(step, self.ranks.rank, self.recorder.quarantine.frames_at(step))
        if self.state.is_passed_over(step):
            return request._replace(positions=())
        return request

    def _load_batch(self, feed: WatchedFeed, batches: Iterator[LoadedBatch]) -> LoadedBatch:
        """Wait for the step's batch. Its frames are on record throughout, in case they kill the process."""
        request = self._request(self.step)
        requested_frames = self.dataset.frames(request)
        self.recorder.set_context(Progress(self.step, request.epoch, request.positions, requested_frames))
        loaded = feed.next(batches, requested_frames)
        if loaded is None:  # a signal has ended the wait, and the other ranks may be inside the step already
            self.guard.call_off()
            self._stop()

        for incident in loaded.incidents:
            self.recorder.record(incident)
        self._failed_loads = failed_loads(loaded)
        batch = loaded.batch or {}
        frames = batch.get("frame_id", [])
        voxels = len(batch.get("voxel_coords", ()))
        self.recorder.set_context(Progress(self.step, loaded.request.epoch, loaded.positions, frames, voxels))
        return loaded

    # The step

    def _train_step(self, loaded: LoadedBatch) -> StepResult:
        lr = apply_schedule(self.optimizer, self.settings, self.step, self.schedule.steps_per_epoch)
        seed_everything(self.options.seed, self.step, self.ranks.rank)  # so a checkpoint needs no generator state
        if not self.model.training:
            self.model.train()

        try:
            result = self.guard(loaded.batch)
        except TooManySkips as error:
            self._blame_skips(error)
        if self.guard.last_summary.called_off:  # by another rank
            self._stop()
        self._log_step(result, lr, has_incidents=bool(result.incidents or loaded.incidents))
        return result

    def _before_waiting(self) -> None:
        """The guarded step calls this just before it waits for the other ranks."""
        if self.step in self.recorder.quarantine.unexplained_steps:
            check_device(self.device)  # so that a late error strikes its own rank before it reaches the others
        self.recorder.heartbeat.waiting()

    def _blame_skips(self, error: TooManySkips) -> NoReturn:
        """The skip budget is spent. That is the weights' fault if they have grown, and otherwise as the error says."""
        divergence = self.state.divergence
        divergence.observe(self.step, self.guard.last_summary.weight_sizes, loss=None)
        if divergence.has_grown:
            self.rollback.after_divergence()
            raise _RolledBack
        if divergence.healthy_step is None and self.state.trained_steps:
            advice = "No step has trained from this checkpoint: if it had diverged, give an earlier one with --ckpt"
            error.fix = f"{error.fix}. {advice}"
        raise error

    def _log_step(self, result: StepResult, lr: float, has_incidents: bool) -> None:
        scalars = {f"train/{name}": value for name, value in result.losses.items()}
        scalars["meta_data/learning_rate"] = lr
        if result.grad_norm is not None:
            scalars["train/grad_norm"] = result.grad_norm
        if has_incidents:
            scalars |= self.recorder.counters()
        self.tensorboard.add(scalars, self.step + 1)

    # After the step

    def _has_events(self) -> bool:
        """The step's one reduction carries this flag. Only if some rank has set it do the ranks talk any further."""
        return self.interruption.requested or bool(self._failed_loads)

    def _gather_events(self, result: StepResult) -> _RankEvents:
        if not result.stop_requested:
            return _RankEvents(is_interrupted=False, failed_loads=[])
        of_each_rank = self.ranks.gather(_RankEvents(self.interruption.requested, self._failed_loads))
        return _RankEvents(
            is_interrupted=any(events.is_interrupted for events in of_each_rank),
            failed_loads=[failure for events in of_each_rank for failure in events.failed_loads],
        )

    def _count_step(self, result: StepResult, events: _RankEvents) -> None:
        self.state.count_step(self.step, self.guard.last_summary, has_lost_frames=bool(events.failed_loads))
        self.step += 1
        if result.committed:
            self.model.global_step += 1
            self.checkpointer.save_held_epochs()
        self.recorder.incidents.flush()
        self._lost_frames.add(events.failed_loads)

    def _roll_back_if_unhealthy(self, result: StepResult) -> None:
        if self._is_finished:
            has_diverged = self._has_diverged_at_the_end(result)
        else:
            has_diverged = self.state.divergence.has_diverged
        if has_diverged:
            self.rollback.after_divergence()
            raise _RolledBack
        if self.guard.last_summary.exposed_spike:
            has_gone_back = self.rollback.after_early_spike()
            if has_gone_back:
                raise _RolledBack

    def _has_diverged_at_the_end(self, result: StepResult) -> bool:
        """After the last step there are no more skips to wait for, and no later step to look at its update."""
        divergence = self.state.divergence
        if result.committed:
            trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            weight_sizes = self.ranks.from_main(read_weight_sizes(trainable))
            divergence.observe(self.step - 1, weight_sizes, loss=None)
        ends_in_skips = self.state.resume_step < self.step
        return divergence.has_diverged or (ends_in_skips and divergence.has_grown)

    def _describe_progress(self, epoch: int, epoch_losses: list[float]) -> str:
        text = f"epoch {epoch}/{self.schedule.epochs}"
        if epoch_losses:
            text += f"  loss {statistics.fmean(epoch_losses[-_SMOOTHED_STEPS:]):.3f}"
        return text

    # After an epoch

    def _finish_epoch(self, epoch: int, epoch_losses: list[float]) -> None:
        if self._is_finished:
            self._check_ending()
        outcome = "no step trained"
        if epoch_losses:
            outcome = f"mean loss {statistics.fmean(epoch_losses):.4f}"
        log.info(f"Epoch {epoch}/{self.schedule.epochs}: {outcome}")
        self.tensorboard.add(self.recorder.counters(), self.step)
        self.checkpointer.save_epoch(self.step)

    def _check_ending(self) -> None:
        """A run that trains nothing can reach its end within the skip budget, as can one whose scans have vanished."""
        if not self.state.trained_steps:
            raise self.guard.diagnosis("every step was skipped")
        last_steps = range(self.state.resume_step, self.step)
        untrained = sum(not self.state.is_passed_over(step) for step in last_steps)
        allowed = self.settings.guard.max_skips_in_a_row
        if untrained > allowed:
            raise self.guard.diagnosis(f"the last {untrained} steps trained nothing (MAX_SKIPS_IN_A_ROW is {allowed})")
        if untrained and self.ranks.is_main:
            announce_skipped_ending(untrained)

    def _validate_if_due(self, even_if_done: bool) -> None:
        epoch, position = self.schedule.place(self.step)
        if self.validator is None or position > 0 or not self.state.trained_steps:
            return
        is_due = self.ranks.from_main(self.validator.is_due(epoch, even_if_done))
        if not is_due or self.validator.is_given_up(epoch, self.step):
            return
        self.checkpointer.save_progress()
        feed = ValidationFeed(self.recorder, self.interruption, self.settings.guard.hang_timeout, self.step)
        is_complete = self.validator.run(epoch, self.step, feed, self.ranks, self.tensorboard)
        if not is_complete:
            self._stop()

    def _stop(self) -> NoReturn:
        """End the run early and in good order, because some rank has had a signal."""
        self.checkpointer.save_progress()
        self.checkpointer.announce()
        self.ranks.barrier()  # a launcher ends the other ranks when one exits
        announce_stop(self.step, self.schedule.total_steps, self.checkpointer.saved_step)
        raise self.interruption.exception()
