"""A run's `ckpt/` folder: which files it holds, which is the newest, and how they are replaced without loss.

| File | Written |
|---|---|
| `checkpoint_epoch_<N>.pth` | at the end of an epoch |
| `latest_model.pth`, `previous_model.pth` | by the clock, and when a run stops |
| `best.pth` | by validation |
| `superseded_<time>/` | has what the run no longer goes on from |
"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pcdet.console import log
from pcdet.errors import CheckpointError
from pcdet.evaluation.checkpoint_watcher import epoch_files
from pcdet.io.atomic import PARTIAL_SUFFIX
from pcdet.io.checkpoints import DamagedCheckpointError, read_checkpoint, write_checkpoint
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.step_schedule import Place


class Checkpoint(NamedTuple):
    """A checkpoint that has been read.

    Attributes:
        path: its file.
        content: its entries; see `RunState.as_checkpoint`.
    """

    path: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Raises `CheckpointError` if the file is missing or damaged."""
        return cls(path, read_checkpoint(path))

    @property
    def place(self) -> Place:
        """Where training goes on. For a run that ended in skipped steps, that is before them."""
        if self.content.get("untrained_from"):
            epoch, position = self.content["untrained_from"]
            return epoch, position
        return int(self.content.get("epoch") or 0), int(self.content.get("position", 0))


class CheckpointFolder:
    """Reads and writes the folder's files.

    Args:
        path: the folder, which need not exist yet.
        kept_epochs: how many epochs' files are kept. None keeps all.

    Attributes:
        best: the path of the best checkpoint in validation.
    """

    def __init__(self, path: Path, kept_epochs: int | None = None) -> None:
        self.path = path
        self.best = path / "best.pth"
        self._kept_epochs = kept_epochs
        # A timed save is written as `next` and renamed, so a failed one costs neither older file.
        self._next = path / "next_model.pth"
        self._latest = path / "latest_model.pth"
        self._previous = path / "previous_model.pth"
        self._timed_files = [self._next, self._latest, self._previous]  # newest first

    def epoch_files(self) -> dict[int, Path]:
        """By epoch, newest first."""
        return dict(reversed(epoch_files(self.path).items()))

    def newest(self, report: Callable[[Incident], None]) -> Checkpoint | None:
        """The checkpoint that is furthest on, or None in a new run. Damaged ones are passed over, and reported.

        Raises:
            CheckpointError: if there are checkpoints, and all are damaged.
        """
        damage: list[CheckpointError] = []
        candidates = []
        for paths in (self.epoch_files().values(), self._timed_files):
            checkpoint = _first_readable(paths, damage.append)
            if checkpoint is not None:
                candidates.append(checkpoint)
        if damage and not candidates:
            problem = f"{damage[0].problem}, and the run has no other checkpoint"
            fix = f"restore it, or delete {self.path} to start from the beginning"
            raise CheckpointError(problem, path=damage[0].path, fix=fix)
        if not candidates:
            return None

        newest = max(candidates, key=lambda checkpoint: (checkpoint.place, checkpoint.content.get("it", 0)))
        for error in damage:
            detail = f"{error.path}: {error.problem}; using {newest.path.name}"
            report(Incident(Cause.DAMAGED_CHECKPOINT, Action.FALL_BACK, detail=detail))
        return newest

    def read_best(self) -> dict[str, Any]:
        """The content of `best.pth`. Empty if there is none that can be read."""
        try:
            return read_checkpoint(self.best)
        except CheckpointError:
            return {}

    def save_timed(self, content: dict[str, Any]) -> Path:
        """Write `latest_model.pth`, and keep the one before it."""
        write_checkpoint(self._next, content)
        with _renaming_in(self.path):
            if self._latest.exists():
                self._latest.replace(self._previous)
            return self._next.replace(self._latest)

    def save_epoch(self, content: dict[str, Any]) -> Path:
        """Write an epoch's file, and remove the oldest ones beyond those that are kept."""
        path = self.path / f"checkpoint_epoch_{content['epoch']}.pth"
        write_checkpoint(path, content)
        if self._kept_epochs:
            newest_first = list(self.epoch_files().values())
            for old in newest_first[self._kept_epochs :]:
                old.unlink()
        return path

    def adopt(self, path: Path) -> Path:
        """Make a checkpoint from elsewhere in the run's folder the latest, without copying it."""
        if path.parent == self.path:
            return path
        with _renaming_in(self.path):
            self.path.mkdir(exist_ok=True)
            return path.replace(self._latest)

    def remove_partial_files(self) -> None:
        """Remove what a process left that was killed while it saved."""
        for path in self.path.glob(f".*.pth.*{PARTIAL_SUFFIX}"):
            path.unlink()

    def branch_from(self, start: Checkpoint | None, is_of_this_run: bool = False) -> None:
        """Move aside what does not lead up to `start`, so that a later resume cannot jump to another history.

        Args:
            start: what the run goes on from. With None, everything is moved.
            is_of_this_run: whether the folder's earlier epochs lead up to `start`, though its file may lie elsewhere.
        """
        last_kept_epoch = -1
        if start and (is_of_this_run or self._holds(start.path)):
            last_kept_epoch = start.place[0]
        superseded = self._files_after(last_kept_epoch)
        if start:
            superseded = [path for path in superseded if not path.samefile(start.path)]
        if not superseded:
            return
        aside = self._unused_subfolder(f"superseded_{time.strftime('%Y%m%d-%H%M%S')}")
        with _renaming_in(self.path):
            aside.mkdir()
            for path in superseded:
                path.rename(aside / path.name)
        log.warning(f"Moved {len(superseded)} checkpoints that the run does not go on from into {aside}")

    def _holds(self, file: Path) -> bool:
        return self.path.is_dir() and file.parent.samefile(self.path)

    def _files_after(self, last_epoch: int) -> list[Path]:
        """Those of later epochs, and the timed ones of any."""
        paths = [path for epoch, path in self.epoch_files().items() if epoch > last_epoch]
        paths += self._timed_files
        if self.read_best().get("epoch", 0) > last_epoch:
            paths.append(self.best)
        return [path for path in paths if path.exists()]

    def _unused_subfolder(self, name: str) -> Path:
        folder = self.path / name
        numbers = itertools.count(2)
        while folder.exists():
            folder = self.path / f"{name}_{next(numbers)}"
        return folder


def _first_readable(paths: Iterable[Path], on_damage: Callable[[CheckpointError], None]) -> Checkpoint | None:
    for path in paths:
        if not path.exists():
            continue
        try:
            return Checkpoint.read(path)
        except DamagedCheckpointError as error:
            on_damage(error)
    return None


@contextmanager
def _renaming_in(folder: Path) -> Iterator[None]:
    """Even a new name can need room on the disk."""
    try:
        yield
    except OSError as error:
        problem = f"cannot move checkpoints ({error.strerror})"
        raise CheckpointError(problem, path=folder, fix="free some disk space") from error
