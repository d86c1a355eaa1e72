"""The training loop."""

import statistics
import time
from collections import Counter
from contextlib import closing
from typing import Any

from pcdet.console import Progress, log
from pcdet.datasets.loader import load_batches
from pcdet.datasets.samples import Loaded, Request, Samples
from pcdet.errors import PcdetError, TrainingStopped
from pcdet.experiment import Experiment
from pcdet.inference.evaluator import Evaluator
from pcdet.io.checkpoints import read_checkpoint
from pcdet.models import Detector
from pcdet.ops.backend import serving_backend
from pcdet.runtime.devices import amp_dtype, describe_device, seed_everything
from pcdet.runtime.faults import RestartNeeded
from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.runtime.ranks import Ranks
from pcdet.training.board import Board
from pcdet.training.checkpoint_folder import CheckpointFolder, Saved
from pcdet.training.epochs import Epochs
from pcdet.training.evidence import Evidence
from pcdet.training.guard import GuardedStep, StepResult
from pcdet.training.interruption import Interruption
from pcdet.training.optimizers import apply_schedule, build_optimizer
from pcdet.training.options import RunOptions
from pcdet.training.resume import report_changes, restore
from pcdet.training.run_folder import save_facts
from pcdet.training.settings import Optimization
from pcdet.training.validation import Validation
from pcdet.training.vitals import Note, Quarantine, Vitals


class Trainer:
    """Every rank runs this. Weights are equal on all, so the first alone saves and scores."""

    def __init__(
        self,
        experiment: Experiment,
        settings: Optimization,
        options: RunOptions,
        model: Detector,
        samples: Samples,
        evaluator: Evaluator | None,
        incidents: IncidentLog,
        vitals: Vitals,
        quarantine: Quarantine,
    ) -> None:
        self.experiment, self.settings, self.options, self.model, self.samples = (
            experiment,
            settings,
            options,
            model,
            samples,
        )
        self.incidents, self.vitals, self.quarantine = incidents, vitals, quarantine
        self.ranks, self.device, self.interruption = Ranks(vitals.waiting), model.global_step.device, Interruption()
        self.epochs = Epochs(len(samples), settings.batch_size_per_gpu, self.ranks.size)
        self.steps = settings.num_epochs * self.epochs.steps_per_epoch
        run = {
            "seed": options.seed,
            "frames": len(samples),
            "ranks": self.ranks.size,
            "sync_bn": options.sync_batch_norm,
        }
        self.facts = {"config": experiment.config, "run": run}
        self.evidence = Evidence(incidents, model, self.ranks.rank, len(samples), self.facts)
        self.checkpoints = CheckpointFolder(options.output / "ckpt", options.kept_checkpoints)
        self.validation = evaluator and Validation(
            evaluator, options, settings.num_epochs, self.checkpoints, self.facts
        )
        self.optimizer = build_optimizer(model, settings)
        self.guard = GuardedStep(
            model,
            self.optimizer,
            settings.guard,
            max_grad_norm=settings.grad_norm_clip,
            amp_dtype=amp_dtype(self.device, settings.amp_dtype) if settings.use_amp else None,
            initial_loss_scale=settings.loss_scale_fp16,
            on_incident=self.evidence.record,
            wants_to_stop=lambda: self.interruption.requested,
            before_waiting=vitals.waiting,
        )
        self.step = 0  # the next one
        self._good_step = self._saved_step = 0  # just after the last one that committed; that was saved
        self._saved_at = time.monotonic()

    def resume(self) -> bool:
        """From --ckpt, or else from the folder's newest checkpoint. False if there is neither."""
        given = self.options.checkpoint
        saved = None
        if self.ranks.is_first and (given is None or self.options.restarted):
            saved = self.checkpoints.newest(self.incidents.record)
        if self.ranks.is_first and given and not (saved and saved.content.get("branched_from") == str(given)):
            saved = Saved(given, read_checkpoint(given))
        if (path := self.ranks.gather(saved and saved.path)[0]) is None:
            return False
        saved = saved or Saved(path, read_checkpoint(path))
        if self.ranks.is_first:
            report_changes(saved, self.facts)
        restore(saved, self.model, self.optimizer)
        self.guard.load_state_dict(saved.content.get("guard_state", {}))
        self.step = self._good_step = self._saved_step = self.epochs.step_at(*saved.place)
        self.ranks.gather(None)  # all have read the file before it can change
        left = f"step {self.step} of {self.steps}" if self.step < self.steps else "which completes the training"
        ignored = "; --pretrained_model is not needed" if self.options.pretrained else ""
        log.info(f"Resuming from {path}, {left}{ignored}")
        if self.ranks.is_first and path == given:
            self.checkpoints.branch_from(saved)
            self.checkpoints.save_timed(self._checkpoint(self.step))
        return True

    def run(self) -> None:
        if self.ranks.is_first:
            self.checkpoints.remove_partial_files()
            save_facts(self.options.output, self.facts, self.experiment.config_file)
        self._announce()
        self.board = Board(self.options.output / "tensorboard" if self.ranks.is_first else None, self.step)
        with self.interruption, closing(self.board):
            try:
                self._validate_if_due(again=self.step >= self.steps)
                self._train()
            except RestartNeeded:
                raise
            except Exception:
                # Skipped steps left no trace, so they are run again once the cause is fixed.
                if self._good_step > self._saved_step:
                    self._save(self._good_step, announce=True)
                raise

    def _train(self) -> None:
        batches = load_batches(self.samples, map(self._request, range(self.step, self.steps)), self.options.workers)
        losses: list[float] = []
        with closing(batches), Progress("step", self.steps, self.step, self.options.steps_between_lines) as progress:
            while self.step < self.steps:
                self._take_up(self._request(self.step))
                result = self._train_step(next(batches))
                self.step += 1
                self._good_step = self.step if result.committed else self._good_step
                losses += [result.losses["loss"]] if result.losses else []
                epoch, position = self.epochs.place(self.step)
                recent = f"  loss {statistics.fmean(losses[-20:]):.3f}" if losses else ""
                progress.advance(f"epoch {epoch + bool(position)}/{self.settings.num_epochs}{recent}")
                if position == 0:
                    self._finish_epoch(epoch, losses)
                    losses = []
                if result.stop_requested and self.step < self.steps:
                    self._stop()
                if position == 0:
                    self._validate_if_due(again=True)
                elif result.learned_limit or time.monotonic() - self._saved_at >= self.options.seconds_between_saves:
                    self._save(self.step)

    def _request(self, step: int) -> Request:
        return self.epochs.request(step, self.ranks.rank, self.quarantine.frames_at(step))

    def _take_up(self, request: Request, loaded: Loaded | None = None) -> None:
        """Note the batch at hand, for incidents and for the process that comes after this one."""
        batch = (loaded and loaded.batch) or {}
        frames = batch.get("frame_id", []) if loaded else self.samples.frames(request)
        voxels = len(batch.get("voxel_coords", ()))
        self.evidence.note = Note(
            self.step, request.epoch, loaded.positions if loaded else request.positions, frames, voxels
        )
        self.vitals.working_on(self.evidence.note)

    def _train_step(self, loaded: Loaded) -> StepResult:
        for incident in loaded.incidents:
            self.evidence.record(incident)
        self._take_up(loaded.request, loaded)
        lr = apply_schedule(self.optimizer, self.settings, self.step, self.epochs.steps_per_epoch)
        seed_everything(self.options.seed, self.step, self.ranks.rank)  # so a checkpoint needs no generator state
        if not self.model.training:
            self.model.train()
        result = self.guard(loaded.batch)
        values = {f"train/{name}": value for name, value in result.losses.items()} | {"meta_data/learning_rate": lr}
        if result.grad_norm is not None:
            self.model.global_step += 1
            values["train/grad_norm"] = result.grad_norm
        if result.incidents or loaded.incidents:
            values |= self._incident_counts()
        self.board.add(values, self.step + 1)
        return result

    def _finish_epoch(self, epoch: int, losses: list[float]) -> None:
        if self.step == self.steps and self._good_step == 0:  # too short a run to use up the skip budget
            raise TrainingStopped("every step was skipped", path=self.incidents.path, fix="see the causes in that file")
        mean = f"mean loss {statistics.fmean(losses):.4f}" if losses else "no step trained"
        log.info(f"Epoch {epoch}/{self.settings.num_epochs}: {mean}")
        self.board.add(self._incident_counts(), self.step)
        if self.ranks.is_first and (epoch % self.options.epochs_between_saves == 0 or self.step == self.steps):
            self._save(self.step, epoch_file=True, announce=self.step == self.steps)

    def _validate_if_due(self, again: bool) -> None:
        """Without `again`, only if a death cut it short."""
        epoch, position = self.epochs.place(self.step)
        if not self.validation or position or not self.ranks.gather(self.validation.is_due(epoch, again))[0]:
            return
        if self._saved_step < self.step:
            self._save(self.step)

        def proceed(frames: list[str]) -> bool:
            self.evidence.note = Note(self.step, frames=frames, evaluating=True)
            self.vitals.working_on(self.evidence.note)
            return not self.interruption.requested

        without = frozenset(self.quarantine.evaluation)
        found = self.validation.evaluator.detect_all(self.ranks, self.evidence.record, proceed, without)
        if found is None:
            self._stop()
        self.vitals.rest()
        if found is not None and self.ranks.is_first:
            metrics = self.validation.score(found, epoch, self.evidence.record)
            self.board.add(
                {f"val/{name}": value for name, value in metrics.items()} | self._incident_counts(), self.step
            )

    def _stop(self) -> None:
        if self._saved_step < self.step:
            self._save(self.step, announce=True)
        self.ranks.gather(None)  # a launcher ends the other ranks when one exits
        log.info(f"Stopped before step {self.step} of {self.steps}. The same command goes on from there.")
        raise self.interruption.exception()

    def _save(self, step: int, epoch_file: bool = False, announce: bool = False) -> None:
        """A failure ends the run only at its last step. Until then there may be room at the next save."""
        self._saved_at = time.monotonic()
        if not self.ranks.is_first:
            return
        self.evidence.note = Note(step)
        self.vitals.working_on(self.evidence.note)
        try:
            save = self.checkpoints.save_epoch if epoch_file else self.checkpoints.save_timed
            path = save(self._checkpoint(step))
        except PcdetError as error:
            if epoch_file and step == self.steps:
                raise
            self.evidence.record(Incident(Cause.FAILED_SAVE, Action.RETRY, detail=f"{error.path}: {error.problem}"))
            return
        self._saved_step = step
        if announce:
            log.info(f"The last good checkpoint is {path}" if step < self.steps else f"The final checkpoint is {path}")

    def _checkpoint(self, step: int) -> dict[str, Any]:
        epoch, position = self.epochs.place(step)
        return {
            "epoch": epoch,
            "position": position,
            "it": step,
            "model_state": self.model.state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "guard_state": self.guard.state_dict(),
            "branched_from": self.options.checkpoint and str(self.options.checkpoint),
            **self.facts,
        }

    def _incident_counts(self) -> dict[str, float]:
        counts = Counter[str]()
        for (cause, _), count in self.incidents.counts().items():
            counts[f"incidents/{cause}"] += count
        return {**counts, "incidents/total": counts.total()}

    def _announce(self) -> None:
        source, size = self.samples.source, sum(parameter.numel() for parameter in self.model.parameters())
        ranks = f", one of {self.ranks.size} ranks" if self.ranks.size > 1 else ""
        log.info(
            f"Training {self.model.settings.name} ({size / 1e6:.2f} M parameters) on {describe_device(self.device)}"
            f"{ranks}, with the {serving_backend(self.device)} backend\n"
            f"  data:   {len(source)} {'simulated ' * source.simulated}frames of {source.split} in {source.root}\n"
            f"  steps:  {self.settings.num_epochs} epochs of {self.epochs.steps_per_epoch}, "
            f"with {self.epochs.batch_size * self.ranks.size} frames in each\n"
            f"  output: {self.options.output}"
        )
