"""Saves and resumes the state of a run. The weights are equal on all ranks, so the first alone writes."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pcdet.console import log
from pcdet.errors import PcdetError
from pcdet.io.checkpoints import read_checkpoint
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.runtime.ranks import Ranks
from pcdet.training.checkpoint_folder import CheckpointFolder, Saved
from pcdet.training.epochs import Epochs
from pcdet.training.evidence import Evidence
from pcdet.training.guard import GuardedStep
from pcdet.training.options import RunOptions
from pcdet.training.resume import report_changes, restore
from pcdet.training.vitals import Note


@dataclass
class Saver:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    guard: GuardedStep
    epochs: Epochs
    options: RunOptions
    evidence: Evidence
    ranks: Ranks

    def __post_init__(self) -> None:
        self.folder = CheckpointFolder(self.options.output / "ckpt", self.options.kept_checkpoints)
        self._saved_step, self._saved_at = 0, time.monotonic()

    def resume(self) -> int | None:
        """The next step, from --ckpt or else from the folder's newest checkpoint. None if there is neither."""
        saved = self._choose() if self.ranks.is_first else None
        if (path := self.ranks.gather(saved and saved.path)[0]) is None:
            return None
        saved = saved or Saved(path, read_checkpoint(path))
        if self.ranks.is_first:
            report_changes(saved, self.evidence.facts)
        restore(saved, self.model, self.optimizer)
        self.guard.load_state_dict(saved.content.get("guard_state", {}))
        step = self.epochs.step_at(*saved.place)
        if "position" not in saved.content and 0 < saved.content.get("it", 0) - step < self.epochs.steps_per_epoch:
            step = int(saved.content["it"])  # OpenPCDet's, from within an epoch
        self._saved_step = step
        self.ranks.gather(None)  # all have read the file before it can change
        left = f"step {step} of {self.epochs.steps}" if step < self.epochs.steps else "which completes the training"
        ignored = "; --pretrained_model is not needed" if self.options.pretrained else ""
        log.info(f"Resuming from {path}, {left}{ignored}")
        if self.ranks.is_first and path == self.options.checkpoint:
            self.folder.branch_from(saved)
            self.folder.save_timed(self._content(step))
        if step == self.epochs.steps and self.epochs.count not in self.folder.epoch_files():
            self.save_epoch(step)  # the disk was full at the end
        return step

    @property
    def is_late(self) -> bool:
        return time.monotonic() - self._saved_at >= self.options.seconds_between_saves

    def save_epoch(self, step: int) -> None:
        """At the end of an epoch, if it is one to keep."""
        is_last = step == self.epochs.steps
        if is_last or self.epochs.place(step)[0] % self.options.epochs_between_saves == 0:
            self._save(step, as_epoch=True, announce=is_last)

    def save_progress(self, step: int, announce: bool = False) -> None:
        if step > self._saved_step:
            self._save(step, as_epoch=False, announce=announce)

    def _choose(self) -> Saved | None:
        """After a restart, what the run has saved since it began from --ckpt goes before that file."""
        given, own = self.options.checkpoint, None
        if given is None or self.options.restarted:
            own = self.folder.newest(self.evidence.record)
        if given is None or (own and own.content.get("branched_from") == str(given)):
            return own
        return Saved(given, read_checkpoint(given))

    def _save(self, step: int, as_epoch: bool, announce: bool) -> None:
        """A failure ends the run only at its last step. Until then there may be room at the next save."""
        self._saved_at = time.monotonic()
        if not self.ranks.is_first:
            return
        self.evidence.take_up(Note(step))
        try:
            path = (self.folder.save_epoch if as_epoch else self.folder.save_timed)(self._content(step))
        except PcdetError as error:
            if as_epoch and step == self.epochs.steps:
                raise
            self.evidence.record(Incident(Cause.FAILED_SAVE, Action.RETRY, detail=f"{error.path}: {error.problem}"))
            return
        self._saved_step = step
        if announce:
            log.info(f"The {'last good' if step < self.epochs.steps else 'final'} checkpoint is {path}")

    def _content(self, step: int) -> dict[str, Any]:
        epoch, position = self.epochs.place(step)
        return {
            "epoch": epoch,
            "position": position,
            "it": step,
            "model_state": self.model.state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "guard_state": self.guard.state_dict(),
            "branched_from": self.options.checkpoint and str(self.options.checkpoint),
            **self.evidence.facts,
        }
