"""Decides when a run is saved, resumes it, and finds the checkpoint to go back to."""

import contextlib
import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pcdet.console import log
from pcdet.errors import CheckpointError, PcdetError
from pcdet.io.checkpoints import on_cpu
from pcdet.runtime.incidents import Action
from pcdet.runtime.ranks import Ranks
from pcdet.training.checkpointing.checkpoint_folder import Checkpoint, CheckpointFolder
from pcdet.training.checkpointing.resume import Origin, Start, choose_start, list_changes, report_changes
from pcdet.training.checkpointing.rollback_points import RollbackPoints
from pcdet.training.checkpointing.run_folder import state_folder
from pcdet.training.checkpointing.run_state import RunState
from pcdet.training.diagnostics.incident_recorder import IncidentRecorder
from pcdet.training.options import RunOptions
from pcdet.training.step_schedule import Place

_LOSS_KEYS = ("CLASS_NAMES", "DATA_CONFIG", "MODEL")  # a change to these may change the loss's scale


class Checkpointer:
    """Saves and loads a `RunState`. Every rank calls it, and the main one alone writes.

    No checkpoint counts a step as done unless it, or a later one, has trained. So the same command always trains the
    skipped batches once their cause is fixed.

    Attributes:
        state: what is saved.
        recorder: takes the incidents.
        ranks: the process group.
        saved_step: where the next start goes on. After the first save, only the main rank knows it.
        saved_path: the checkpoint that it goes on from, likewise.
    """

    def __init__(self, state: RunState, options: RunOptions, recorder: IncidentRecorder, ranks: Ranks) -> None:
        self.state = state
        self.recorder = recorder
        self.ranks = ranks
        self.saved_step = 0
        self.saved_path: Path | None = None
        self._options = options
        self._schedule = state.schedule
        self._folder = CheckpointFolder(options.output / "ckpt", options.kept_checkpoints)
        self._rollback_points = RollbackPoints(state_folder(options.output))
        self._saved_at = time.monotonic()
        self._held_epochs: list[dict[str, Any]] = []  # that ended during a run of skips
        self._is_branch = False

    # Starting

    def resume(self) -> bool:
        """Load --ckpt or the folder's newest checkpoint into the state. False if there is neither."""
        start = self._choose_start()
        if start is None:
            return False
        self.state.origin = start.origin
        self.state.load(start.checkpoint)
        self.saved_step = self.state.resume_step
        self.saved_path = start.checkpoint.path

        changes = list_changes(start.checkpoint, self.recorder.facts)
        if any(change.startswith(_LOSS_KEYS) for change in changes):
            self.state.divergence.forget_losses()
        self._announce_resuming(start.checkpoint, changes)

        self._is_branch = start.is_branch
        if start.is_branch:
            self.state.passed_over = None
            if self.ranks.is_main:
                self._folder.branch_from(start.checkpoint)
        return True

    def begin(self) -> None:
        """Once the weights to start from are in place: see to it that there is a state to go back to."""
        step = self.state.resume_step
        can_go_back = self.ranks.from_main(self._has_healthy_rollback_point())
        if not can_go_back:
            self.state.divergence.begin_anew()
        if not self.ranks.is_main:
            return

        self._folder.remove_partial_files()
        if can_go_back:
            self._rollback_points.remove(after=self._schedule.place(step))
        else:
            self._rollback_points.remove()
        if step < self._schedule.total_steps:  # or the saved config would no longer be the model's
            self.recorder.save_facts()
            self._offer_rollback_point(self.state.as_checkpoint(step))
        if self._is_branch:
            self._save_timed()
        if step == self._schedule.total_steps and self._schedule.epochs not in self._folder.epoch_files():
            self.save_epoch(step)  # the disk was full at the end

    def _choose_start(self) -> Start | None:
        """The main rank's choice, on every rank."""
        start = None
        if self.ranks.is_main:
            start = choose_start(self._folder, self._options, self.recorder.record)
        checkpoint, origin, is_branch = start or (None, Origin(), False)
        checkpoint = self._share(checkpoint)
        if checkpoint is None:
            return None
        origin, is_branch = self.ranks.from_main((origin, is_branch))
        return Start(checkpoint, origin, is_branch)

    def _share(self, checkpoint: Checkpoint | None) -> Checkpoint | None:
        """The main rank's checkpoint, on every rank. The others read it from its file."""
        path = None
        if checkpoint is not None:
            path = checkpoint.path
        path = self.ranks.from_main(path)
        if path is not None and checkpoint is None:
            checkpoint = Checkpoint.read(path)
        self.ranks.barrier()  # all have read the file before it can change
        return checkpoint

    def _announce_resuming(self, checkpoint: Checkpoint, changes: list[str]) -> None:
        step = self.state.resume_step
        is_finished = step >= self._schedule.total_steps
        if self.ranks.is_main:
            report_changes(checkpoint, changes, is_finished)
        message = f"Resuming from {checkpoint.path}, "
        if is_finished:
            message += "which completes the training"
        else:
            message += f"step {step} of {self._schedule.total_steps}"
        if self._options.pretrained:
            message += "; --pretrained_model is not needed"
        log.info(message)

    # Saving

    @property
    def is_save_due(self) -> bool:
        """Whether the time between saves has passed."""
        return time.monotonic() - self._saved_at >= self._options.seconds_between_saves

    def save_progress(self) -> None:
        """Save up to the last step that has trained, unless that is saved already."""
        self._saved_at = time.monotonic()
        if self.ranks.is_main and self.state.trained_steps and self.state.resume_step > self.saved_step:
            self._save_timed()

    def save_epoch(self, step: int) -> None:
        """At the end of an epoch, if it is one to keep. During a run of skips its file waits for a step to train."""
        epoch, _ = self._schedule.place(step)
        is_last = step == self._schedule.total_steps
        is_kept = is_last or epoch % self._options.epochs_between_saves == 0
        if not (self.ranks.is_main and is_kept and self.state.trained_steps):
            return
        content = self.state.as_checkpoint(step)
        ends_in_skips = self.state.resume_step < step
        if is_last:
            if ends_in_skips:
                content["untrained_from"] = self._schedule.place(self.state.resume_step)
            self._save(self._folder.save_epoch, content, is_final=True)
        elif ends_in_skips:
            self.save_progress()
            self._held_epochs.append(copy.deepcopy(on_cpu(content)))
        else:
            self._save(self._folder.save_epoch, content)

    def save_held_epochs(self) -> None:
        """A step has trained, so the skips before it are settled, and the epochs that ended in them get their files."""
        if not self._held_epochs:
            return
        for content in self._held_epochs:
            self._save(self._folder.save_epoch, content, offers_rollback=False)
        self._held_epochs.clear()
        self.save_progress()  # those files are from amid the skips, whose count a resume would lack

    def _save_timed(self) -> bool:
        return self._save(self._folder.save_timed, self.state.as_checkpoint(self.state.resume_step))

    def _save(
        self,
        write: Callable[[dict[str, Any]], Path],
        content: dict[str, Any],
        is_final: bool = False,
        offers_rollback: bool = True,
    ) -> bool:
        """Returns whether it worked. Only the final save ends the run by failing: the next may find room."""
        step = content["it"]
        self._saved_at = time.monotonic()
        with self.recorder.between_batches(step):
            try:
                self.saved_path = write(content)
            except PcdetError as error:
                if is_final:
                    self.recorder.record_failed_save(error, Action.STOP)
                    raise
                self.recorder.record_failed_save(error)
                return False
            self.saved_step = min(step, self.state.resume_step)
            if step < self._schedule.total_steps:
                self.recorder.save_facts()
                if offers_rollback:
                    self._offer_rollback_point(content)
        return True

    # Going back

    def find_healthy(self) -> Checkpoint | None:
        """The newest checkpoint that has proved healthy. None if the disk has never had room for one."""
        healthy = None
        if self.ranks.is_main:
            healthy = self._newest_healthy()
        return self._share(healthy)

    def go_on_from(self, healthy: Checkpoint | None) -> None:
        """The state has gone back to `healthy`. Move aside what was saved since, and save the state in its place."""
        self._held_epochs.clear()
        if not self.ranks.is_main:
            return
        self.saved_step = 0
        self.saved_path = None
        self._folder.branch_from(healthy, is_of_this_run=True)
        if healthy is None:
            return
        self._rollback_points.remove(after=healthy.place)
        is_saved = self._save_timed()
        if not is_saved:
            self.saved_step = self.state.resume_step
            self.saved_path = self._folder.adopt(healthy.path)  # which needs no room

    def _healthy_place(self) -> Place | None:
        """How far the run has proved healthy. None until a step has trained."""
        step = self.state.divergence.healthy_step
        if step is None:
            return None
        return self._schedule.place(step)

    def _has_healthy_rollback_point(self) -> bool:
        healthy = self._healthy_place()
        if healthy is None or self._is_branch:  # a branch's points are those of another history
            return False
        return bool(self._rollback_points.up_to(healthy))

    def _newest_healthy(self) -> Checkpoint | None:
        healthy = self._healthy_place() or (0, 0)
        files = {(epoch, 0): path for epoch, path in self._folder.epoch_files().items() if (epoch, 0) <= healthy}
        files |= self._rollback_points.up_to(healthy)
        for place in sorted(files, reverse=True):
            with contextlib.suppress(CheckpointError):
                return Checkpoint.read(files[place])
        return None

    def _offer_rollback_point(self, content: dict[str, Any]) -> None:
        if self.state.divergence.has_grown:
            return
        try:
            self._rollback_points.offer(content, self._healthy_place())
        except PcdetError as error:
            self.recorder.record_failed_save(error)

    # Ending

    def finish(self) -> None:
        """The run is complete, so it has nothing to go back to any more."""
        if self.ranks.is_main:
            self._rollback_points.remove()

    def announce(self) -> None:
        """Name the checkpoints that the user will want."""
        if not self.ranks.is_main:
            return
        final = self._folder.epoch_files().get(self._schedule.epochs)
        if final and (final == self.saved_path or self.saved_step >= self._schedule.total_steps):
            log.info(f"The final checkpoint is {final}")
        elif self.saved_path:
            log.info(f"The last good checkpoint is {self.saved_path}")
        if self._folder.best.exists():
            log.info(f"The best in validation is {self._folder.best}")
