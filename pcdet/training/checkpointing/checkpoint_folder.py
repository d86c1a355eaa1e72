"""A run's `ckpt/` folder."""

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

# Newest first. A timed save is written as `next` and renamed, so a failed one costs neither older file.
_TIMED = ("next_model.pth", "latest_model.pth", "previous_model.pth")


class Saved(NamedTuple):
    path: Path
    content: dict[str, Any]

    @property
    def place(self) -> Place:
        """Where training goes on. For a run that ended in skipped steps, that is before them."""
        if untrained := self.content.get("untrained_from"):
            return untrained[0], untrained[1]
        return int(self.content.get("epoch") or 0), int(self.content.get("position", 0))


class CheckpointFolder:
    def __init__(self, path: Path, kept_epochs: int | None = None) -> None:
        self.path, self._kept_epochs = path, kept_epochs
        self.best = path / "best.pth"

    def newest(self, report: Callable[[Incident], None]) -> Saved | None:
        """The checkpoint that is furthest on, passing over damaged ones aloud."""
        damaged: list[CheckpointError] = []

        def first_readable(paths: Iterable[Path]) -> Saved | None:
            for path in filter(Path.exists, paths):
                try:
                    return Saved(path, read_checkpoint(path))
                except DamagedCheckpointError as error:
                    damaged.append(error)
            return None

        found = [first_readable(self.epoch_files().values()), first_readable(self.path / name for name in _TIMED)]
        newest = max(filter(None, found), key=lambda saved: (saved.place, saved.content.get("it", 0)), default=None)
        if damaged and newest is None:
            problem = f"{damaged[0].problem}, and the run has no other checkpoint"
            fix = f"restore it, or delete {self.path} to start from the beginning"
            raise CheckpointError(problem, path=damaged[0].path, fix=fix)
        for error in damaged if newest else ():
            detail = f"{error.path}: {error.problem}; using {newest and newest.path.name}"
            report(Incident(Cause.DAMAGED_CHECKPOINT, Action.FALL_BACK, detail=detail))
        return newest

    def save_timed(self, content: dict[str, Any]) -> Path:
        upcoming, latest, previous = (self.path / name for name in _TIMED)
        write_checkpoint(upcoming, content)
        with _renaming_in(self.path):
            if latest.exists():
                latest.replace(previous)
            return upcoming.replace(latest)

    def adopt(self, path: Path) -> Path:
        """Make a checkpoint from elsewhere in the run's folder the latest, without copying it."""
        if path.parent == self.path:
            return path
        with _renaming_in(self.path):
            self.path.mkdir(exist_ok=True)
            return path.replace(self.path / _TIMED[1])

    def save_epoch(self, content: dict[str, Any]) -> Path:
        path = self.path / f"checkpoint_epoch_{content['epoch']}.pth"
        write_checkpoint(path, content)
        for old in list(self.epoch_files().values())[self._kept_epochs :] if self._kept_epochs else ():
            old.unlink()
        return path

    def read_best(self) -> dict[str, Any]:
        """Empty if there is none that can be read."""
        try:
            return read_checkpoint(self.best)
        except CheckpointError:
            return {}

    def remove_partial_files(self) -> None:
        """Those of a process that was killed while it saved."""
        for path in self.path.glob(f".*.pth.*{PARTIAL_SUFFIX}"):
            path.unlink()

    def branch_from(self, start: Saved | None, is_ours: bool = False) -> None:
        """Move aside what does not lead up to `start`, so that a later resume cannot jump to another history.

        `is_ours` says that `start` is of this run, though its file may lie elsewhere.
        """
        last_epoch = -1
        if start and (is_ours or (self.path.is_dir() and start.path.parent.samefile(self.path))):
            last_epoch = start.place[0]
        others = [path for epoch, path in self.epoch_files().items() if epoch > last_epoch]
        others += [self.path / name for name in _TIMED]
        if self.read_best().get("epoch", 0) > last_epoch:
            others.append(self.best)
        others = [path for path in others if path.exists() and not (start and path.samefile(start.path))]
        if not others:
            return
        stem = f"superseded_{time.strftime('%Y%m%d-%H%M%S')}"
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        aside = next(self.path / name for name in names if not (self.path / name).exists())
        with _renaming_in(self.path):
            aside.mkdir()
            for path in others:
                path.rename(aside / path.name)
        log.warning(f"Moved {len(others)} checkpoints that the run does not go on from into {aside}")

    def epoch_files(self) -> dict[int, Path]:
        """Newest first."""
        return dict(reversed(epoch_files(self.path).items()))


@contextmanager
def _renaming_in(folder: Path) -> Iterator[None]:
    """Even a new name can need room on the disk."""
    try:
        yield
    except OSError as error:
        problem = f"cannot move checkpoints ({error.strerror})"
        raise CheckpointError(problem, path=folder, fix="free some disk space") from error
