"""The training loop."""

import statistics
from contextlib import closing
from typing import NoReturn

from pcdet.console import Progress, log
from pcdet.datasets.loader import load_batches
from pcdet.datasets.samples import Loaded, Request, Samples
from pcdet.errors import TrainingStopped
from pcdet.models import Detector, load_weights
from pcdet.ops.backend import serving_backend
from pcdet.runtime.devices import amp_dtype, describe_device, seed_everything
from pcdet.runtime.faults import RestartNeeded
from pcdet.runtime.ranks import Ranks
from pcdet.training.board import Board
from pcdet.training.epochs import Epochs
from pcdet.training.evidence import Evidence
from pcdet.training.guard import GuardedStep, StepResult
from pcdet.training.interruption import Interruption
from pcdet.training.optimizers import apply_schedule, build_optimizer
from pcdet.training.options import RunOptions
from pcdet.training.saver import Saver
from pcdet.training.settings import Optimization
from pcdet.training.validation import Validation
from pcdet.training.vitals import Note

_SMOOTHED_STEPS = 20  # for the loss beside the progress bar


class Trainer:
    """Every rank runs this. Making it resumes the run, if there is one."""

    def __init__(
        self,
        model: Detector,
        samples: Samples,
        validation: Validation | None,
        settings: Optimization,
        options: RunOptions,
        evidence: Evidence,
    ) -> None:
        self.model, self.samples, self.validation = model, samples, validation
        self.settings, self.options, self.evidence = settings, options, evidence
        self.device, self.ranks = model.global_step.device, Ranks(evidence.vitals.waiting)
        self.epochs = Epochs(settings.num_epochs, len(samples), settings.batch_size_per_gpu, self.ranks.size)
        self.interruption = Interruption()
        self.optimizer = build_optimizer(model, settings)
        self.guard = GuardedStep(
            model,
            self.optimizer,
            settings.guard,
            max_grad_norm=settings.grad_norm_clip,
            amp_dtype=amp_dtype(self.device, settings.amp_dtype) if settings.use_amp else None,
            initial_loss_scale=settings.loss_scale_fp16,
            on_incident=evidence.record,
            wants_to_stop=lambda: self.interruption.requested,
            before_waiting=evidence.vitals.waiting,
        )
        self.saver = Saver(model, self.optimizer, self.guard, self.epochs, options, evidence, self.ranks)
        resumed = self.saver.resume()
        if resumed is None and options.pretrained:
            load_weights(model, options.pretrained, partial=True)
        self.step = resumed or 0  # the next one
        self._good_step = self.step  # just after the last one that committed
        self.board = Board(options.output / "tensorboard" if self.ranks.is_first else None, self.step)

    def run(self) -> None:
        self._announce()
        with self.interruption, closing(self.board):
            try:
                self._validate_if_due(again=self.step >= self.epochs.steps)
                self._train()
            except RestartNeeded:
                raise
            except Exception:
                # Skipped steps left no trace, so they are run again once the cause is fixed.
                self.saver.save_progress(self._good_step, announce=True)
                raise

    def _train(self) -> None:
        steps, losses = self.epochs.steps, list[float]()
        batches = load_batches(self.samples, map(self._request, range(self.step, steps)), self.options.workers)
        with closing(batches), Progress("step", steps, self.step, self.options.steps_between_lines) as progress:
            while self.step < steps:
                request = self._request(self.step)
                self.evidence.take_up(Note(self.step, request.epoch, request.positions, self.samples.frames(request)))
                result = self._train_step(next(batches))
                losses += [result.losses["loss"]] if result.losses else []
                recent = f"  loss {statistics.fmean(losses[-_SMOOTHED_STEPS:]):.3f}" if losses else ""
                progress.advance(f"epoch {request.epoch + 1}/{self.epochs.count}{recent}")
                if ends_epoch := self.epochs.place(self.step)[1] == 0:
                    self._finish_epoch(request.epoch + 1, losses)
                    losses = []
                if result.stop_requested and self.step < steps:
                    self._stop()
                if result.learned_limit or self.saver.is_late:
                    self.saver.save_progress(self.step)
                if ends_epoch:
                    self._validate_if_due(again=True)

    def _request(self, step: int) -> Request:
        return self.epochs.request(step, self.ranks.rank, self.evidence.quarantine.frames_at(step))

    def _train_step(self, loaded: Loaded) -> StepResult:
        for incident in loaded.incidents:
            self.evidence.record(incident)
        batch = loaded.batch or {}
        frames, voxels = batch.get("frame_id", []), len(batch.get("voxel_coords", ()))
        self.evidence.take_up(Note(self.step, loaded.request.epoch, loaded.positions, frames, voxels))
        lr = apply_schedule(self.optimizer, self.settings, self.step, self.epochs.steps_per_epoch)
        seed_everything(self.options.seed, self.step, self.ranks.rank)  # so a checkpoint needs no generator state
        if not self.model.training:
            self.model.train()

        result = self.guard(loaded.batch)
        self.step += 1
        values = {f"train/{name}": value for name, value in result.losses.items()} | {"meta_data/learning_rate": lr}
        if result.grad_norm is not None:
            self._good_step, values["train/grad_norm"] = self.step, result.grad_norm
            self.model.global_step += 1
        self.board.add(values | (self.evidence.counters() if result.incidents or loaded.incidents else {}), self.step)
        return result

    def _finish_epoch(self, epoch: int, losses: list[float]) -> None:
        if self.step == self.epochs.steps and self._good_step == 0:  # too short a run to use up the skip budget
            raise TrainingStopped(
                "every step was skipped", path=self.evidence.incidents.path, fix="see the causes there"
            )
        mean = f"mean loss {statistics.fmean(losses):.4f}" if losses else "no step trained"
        log.info(f"Epoch {epoch}/{self.epochs.count}: {mean}")
        self.board.add(self.evidence.counters(), self.step)
        self.saver.save_epoch(self.step)

    def _validate_if_due(self, again: bool) -> None:
        """Without `again`, only if a death cut it short."""
        epoch, position = self.epochs.place(self.step)
        if not self.validation or position or not self.ranks.gather(self.validation.is_due(epoch, again))[0]:
            return
        self.saver.save_progress(self.step)

        def proceed(frames: list[str]) -> bool:
            self.evidence.take_up(Note(self.step, frames=frames, evaluating=True))
            return not self.interruption.requested

        without = frozenset(self.evidence.quarantine.evaluation)
        found = self.validation.evaluator.detect_all(self.ranks, self.evidence.record, proceed, without)
        if found is None:
            self._stop()
        self.evidence.vitals.rest()
        if self.ranks.is_first:
            metrics = {f"val/{name}": value for name, value in self.validation.score(found, epoch).items()}
            self.board.add(metrics | self.evidence.counters(), self.step)
            self.board.add_pictures(self.validation.folder(epoch), self.step)

    def _stop(self) -> NoReturn:
        self.saver.save_progress(self.step, announce=True)
        self.ranks.gather(None)  # a launcher ends the other ranks when one exits
        log.info(f"Stopped after {self.step} of {self.epochs.steps} steps. The same command goes on from there.")
        raise self.interruption.exception()

    def _announce(self) -> None:
        source, size = self.samples.source, sum(parameter.numel() for parameter in self.model.parameters())
        ranks = f", one of {self.ranks.size} ranks" if self.ranks.size > 1 else ""
        log.info(
            f"Training {self.model.settings.name} ({size / 1e6:.2f} M parameters) on {describe_device(self.device)}"
            f"{ranks}, with the {serving_backend(self.device)} backend\n"
            f"  data:   {len(source)} {'simulated ' * source.simulated}frames of {source.split} in {source.root}\n"
            f"  steps:  {self.epochs.count} epochs of {self.epochs.steps_per_epoch}, "
            f"with a batch size of {self.epochs.batch_size * self.ranks.size}\n"
            f"  output: {self.options.output}"
        )
