"""Records incidents with what `pcdet replay` needs to repeat them."""

import contextlib
from pathlib import Path
from typing import Any

from torch import nn

from pcdet.errors import PcdetError, TrainingStopped
from pcdet.io.checkpoints import write_checkpoint
from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.vitals import Note

_KEPT_WEIGHTS = 3  # files for each rank
_MOST_UNREADABLE = 0.5  # share of the frames


def weights_path(output: Path, step: int, rank: int) -> Path:
    return output / "incident_weights" / f"rank_{rank}_step_{step}.pth"


class Evidence:
    def __init__(self, incidents: IncidentLog, model: nn.Module, rank: int, frames: int, facts: dict[str, Any]) -> None:
        """`facts` are a checkpoint's `config` and `run` entries."""
        self.note = Note()  # the batch at hand
        self._incidents, self._model, self._rank, self._facts = incidents, model, rank, facts
        self._frames, self._unreadable = frames, set[str]()

    def record(self, incident: Incident) -> None:
        note = self.note
        if note.evaluating:
            self._incidents.record(incident, step=note.step, evaluating=True)
            return
        self._incidents.record(incident, step=note.step, epoch=note.epoch, positions=list(note.positions))
        if incident.cause in (Cause.NON_FINITE, Cause.UNKNOWN, Cause.BUG) and incident.action in (
            Action.SKIP,
            Action.STOP,
        ):
            self._keep_weights(note.step or 0)
        if incident.cause is Cause.UNREADABLE:
            self._unreadable.update(incident.frames)
            if len(self._unreadable) > _MOST_UNREADABLE * self._frames:
                problem = (
                    f"{len(self._unreadable)} of {self._frames} frames are unreadable. The latest: {incident.detail}"
                )
                raise TrainingStopped(f"training stopped: {problem}")

    def _keep_weights(self, step: int) -> None:
        """A NaN may not come back with the weights of the nearest checkpoint."""
        path = weights_path(self._incidents.path.parent, step, self._rank)
        with contextlib.suppress(PcdetError):  # a full disk
            write_checkpoint(path, {"model_state": self._model.state_dict(), "it": step, **self._facts})
        kept = sorted(path.parent.glob(f"rank_{self._rank}_step_*.pth"), key=lambda file: file.stat().st_mtime_ns)
        for old in kept[:-_KEPT_WEIGHTS]:
            old.unlink()
