"""Saves a run, resumes it, and takes it back to a healthy state. The first rank alone writes."""

import contextlib
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pcdet.console import log
from pcdet.errors import CheckpointError, PcdetError
from pcdet.io.checkpoints import on_cpu, read_checkpoint
from pcdet.runtime.incidents import Action
from pcdet.runtime.ranks import Ranks
from pcdet.training.checkpointing.checkpoint_folder import CheckpointFolder, Saved
from pcdet.training.checkpointing.resume import choose_start, list_changes, report_changes
from pcdet.training.checkpointing.rollback_points import RollbackPoints
from pcdet.training.checkpointing.run_folder import state_folder
from pcdet.training.checkpointing.run_state import RunState
from pcdet.training.diagnostics.incident_recorder import IncidentRecorder
from pcdet.training.options import RunOptions

_LOSS_KEYS = ("CLASS_NAMES", "DATA_CONFIG", "MODEL")  # a change to these may change the loss's scale


@dataclass
class Checkpointer:
    """No checkpoint counts a step as done unless it, or a later one, has trained."""

    state: RunState
    options: RunOptions
    evidence: IncidentRecorder
    ranks: Ranks

    def __post_init__(self) -> None:
        self.folder = CheckpointFolder(self.options.output / "ckpt", self.options.kept_checkpoints)
        self.saved_step = 0  # where the next start goes on. It and `saved_path` are known on the first rank
        self.saved_path: Path | None = None
        self._saved_at = time.monotonic()
        self._epochs = self.state.epochs
        self._rollback_points = RollbackPoints(state_folder(self.options.output))
        self._held_epochs: list[dict[str, Any]] = []  # that ended during a run of skips
        self._is_branch = False

    def resume(self) -> bool:
        """Load --ckpt or the folder's newest checkpoint into the state. False if there is neither."""
        start = choose_start(self.folder, self.options, self.evidence.record) if self.ranks.is_main else None
        saved = self._share(start and start.saved)
        if saved is None:
            return False
        self.state.origin, self._is_branch = self.ranks.gather(start and (start.origin, start.is_branch))[0]  # type: ignore[misc]
        self.state.load(saved)
        step = self.state.resume_step
        self.saved_step = step
        self.saved_path = saved.path

        changes = list_changes(saved, self.evidence.facts)
        if any(change.startswith(_LOSS_KEYS) for change in changes):
            self.state.divergence.forget_losses()
        is_finished = step >= self._epochs.steps
        if self.ranks.is_main:
            report_changes(saved, changes, is_finished)
        left = "which completes the training" if is_finished else f"step {step} of {self._epochs.steps}"
        ignored = "; --pretrained_model is not needed" if self.options.pretrained else ""
        log.info(f"Resuming from {saved.path}, {left}{ignored}")
        if self._is_branch:
            self.state.passed_over = None
            if self.ranks.is_main:
                self.folder.branch_from(saved)
        return True

    def begin(self) -> None:
        """Once the weights to start from are in place: see to it that there is a state to go back to."""
        state = self.state
        healthy_step = None if self._is_branch else state.divergence.healthy_step
        has_point = healthy_step is not None and bool(self._rollback_points.up_to(self._epochs.place(healthy_step)))
        has_point = self.ranks.gather(has_point)[0]
        if not has_point:
            state.divergence.begin_anew()
        if not self.ranks.is_main:
            return
        self.folder.remove_partial_files()
        self._rollback_points.remove(after=self._epochs.place(state.resume_step) if has_point else None)
        if state.resume_step < self._epochs.steps:  # or the saved config would no longer be the model's
            self.evidence.save_facts()
            self._offer_rollback_point(state.as_checkpoint(state.resume_step))
        if self._is_branch:
            self._save(self.folder.save_timed, state.as_checkpoint(state.resume_step))
        if state.resume_step == self._epochs.steps and self._epochs.count not in self.folder.epoch_files():
            self.save_epoch(state.resume_step)  # the disk was full at the end

    @property
    def is_late(self) -> bool:
        return time.monotonic() - self._saved_at >= self.options.seconds_between_saves

    def save_progress(self) -> None:
        self._saved_at = time.monotonic()
        if self.ranks.is_main and self.state.trained_steps and self.state.resume_step > self.saved_step:
            self._save(self.folder.save_timed, self.state.as_checkpoint(self.state.resume_step))

    def save_epoch(self, step: int) -> None:
        """At the end of an epoch, if it is one to keep. During a run of skips its file waits for a step to train."""
        state = self.state
        is_last = step == self._epochs.steps
        is_kept = is_last or self._epochs.place(step)[0] % self.options.epochs_between_saves == 0
        if not (self.ranks.is_main and is_kept and state.trained_steps):
            return
        content = state.as_checkpoint(step)
        if is_last:
            if state.resume_step < step:
                content["untrained_from"] = self._epochs.place(state.resume_step)
            self._save(self.folder.save_epoch, content, is_final=True)
        elif state.resume_step < step:
            self.save_progress()
            self._held_epochs.append(copy.deepcopy(on_cpu(content)))
        else:
            self._save(self.folder.save_epoch, content)

    def save_held_epochs(self) -> None:
        """A step has trained, so the skips before it are settled."""
        if not self._held_epochs:
            return
        for content in self._held_epochs:
            self._save(self.folder.save_epoch, content, offers_rollback=False)
        self._held_epochs.clear()
        self.save_progress()  # those files are from amid the skips, whose count a resume would lack

    def find_healthy(self) -> Saved | None:
        """The newest checkpoint that has proved healthy. None if the disk has never had room for one."""
        return self._share(self._newest_healthy() if self.ranks.is_main else None)

    def go_on_from(self, healthy: Saved | None) -> None:
        """The state has gone back to `healthy`. Move aside what was saved since, and save the state in its place."""
        self._held_epochs.clear()
        if not self.ranks.is_main:
            return
        self.saved_step = 0
        self.saved_path = None
        self.folder.branch_from(healthy, is_ours=True)
        if healthy is None:
            return
        self._rollback_points.remove(after=healthy.place)
        if not self._save(self.folder.save_timed, self.state.as_checkpoint(self.state.resume_step)):
            self.saved_step = self.state.resume_step
            self.saved_path = self.folder.adopt(healthy.path)  # which needs no room

    def finish(self) -> None:
        if self.ranks.is_main:
            self._rollback_points.remove()

    def announce(self) -> None:
        """Name the checkpoints that the user will want."""
        if not self.ranks.is_main:
            return
        final = self.folder.epoch_files().get(self._epochs.count)
        if final and (final == self.saved_path or self.saved_step >= self._epochs.steps):
            log.info(f"The final checkpoint is {final}")
        elif self.saved_path:
            log.info(f"The last good checkpoint is {self.saved_path}")
        if self.folder.best.exists():
            log.info(f"The best in validation is {self.folder.best}")

    def _share(self, saved: Saved | None) -> Saved | None:
        """The first rank's choice, on every rank."""
        path = self.ranks.gather(saved and saved.path)[0]
        if path is not None and saved is None:
            saved = Saved(path, read_checkpoint(path))
        self.ranks.gather(None)  # all have read the file before it can change
        return saved

    def _newest_healthy(self) -> Saved | None:
        healthy = self._epochs.place(self.state.divergence.healthy_step or 0)
        files = {(epoch, 0): path for epoch, path in self.folder.epoch_files().items() if (epoch, 0) <= healthy}
        files |= self._rollback_points.up_to(healthy)
        for _, path in sorted(files.items(), reverse=True):
            with contextlib.suppress(CheckpointError):
                return Saved(path, read_checkpoint(path))
        return None

    def _save(
        self,
        write: Callable[[dict[str, Any]], Path],
        content: dict[str, Any],
        is_final: bool = False,
        offers_rollback: bool = True,
    ) -> bool:
        """Returns whether it worked. Only the final save ends the run by failing: the next may find room."""
        self._saved_at = time.monotonic()
        with self.evidence.between_batches(content["it"]):
            try:
                self.saved_path = write(content)
            except PcdetError as error:
                self.evidence.record_failed_save(error, Action.STOP if is_final else Action.RETRY)
                if is_final:
                    raise
                return False
            self.saved_step = min(content["it"], self.state.resume_step)
            if content["it"] < self._epochs.steps:
                self.evidence.save_facts()
                if offers_rollback:
                    self._offer_rollback_point(content)
        return True

    def _offer_rollback_point(self, content: dict[str, Any]) -> None:
        watch = self.state.divergence
        if watch.has_grown:
            return
        healthy = None if watch.healthy_step is None else self._epochs.place(watch.healthy_step)
        try:
            self._rollback_points.offer(content, healthy)
        except PcdetError as error:
            self.evidence.record_failed_save(error)
