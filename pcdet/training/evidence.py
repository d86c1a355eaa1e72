"""Knows the batch at hand, and records incidents with what `pcdet replay` needs to repeat them."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from pcdet.errors import PcdetError, TrainingStopped
from pcdet.io.checkpoints import write_checkpoint
from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.vitals import Note, Quarantine, Vitals

_KEPT_WEIGHTS = 3  # files for each rank
_MOST_UNREADABLE = 0.5  # share of the frames
_WORTH_REPLAYING = (Cause.NON_FINITE, Cause.UNKNOWN, Cause.BUG)


def weights_path(output: Path, step: int, rank: int) -> Path:
    return output / "incident_weights" / f"rank_{rank}_step_{step}.pth"


@dataclass
class Evidence:
    incidents: IncidentLog
    vitals: Vitals
    quarantine: Quarantine
    model: nn.Module
    facts: dict[str, Any]  # a checkpoint's `config`, `run` and `scan_profile` entries

    def __post_init__(self) -> None:
        self._note, self._unreadable = Note(), set[str]()

    def take_up(self, note: Note) -> None:
        """For incidents, and for the process that comes after this one."""
        self._note = note
        self.vitals.working_on(note)

    def record(self, incident: Incident) -> None:
        note = self._note
        if note.evaluating:
            self.incidents.record(incident, step=note.step, evaluating=True)
            return
        self.incidents.record(incident, step=note.step, epoch=note.epoch, positions=list(note.positions))
        if incident.cause in _WORTH_REPLAYING and incident.action in (Action.SKIP, Action.STOP):
            self._keep_weights(note.step or 0)
        if incident.cause is Cause.UNREADABLE:
            self._unreadable.update(incident.frames)
            lost, frames = len(self._unreadable), self.facts["run"]["frames"]
            if lost > _MOST_UNREADABLE * frames:
                raise TrainingStopped(f"{lost} of {frames} frames are unreadable. The latest: {incident.detail}")

    def counters(self) -> dict[str, float]:
        """For TensorBoard."""
        counts = Counter[str]()
        for (cause, _), count in self.incidents.counts().items():
            counts[f"incidents/{cause}"] += count
        return {**counts, "incidents/total": counts.total()}

    def _keep_weights(self, step: int) -> None:
        """A NaN may not come back with the weights of the nearest checkpoint."""
        rank = self.incidents.rank
        path = weights_path(self.incidents.path.parent, step, rank)
        with contextlib.suppress(PcdetError):  # a full disk
            write_checkpoint(path, {"model_state": self.model.state_dict(), "it": step, **self.facts})
        kept = sorted(path.parent.glob(f"rank_{rank}_step_*.pth"), key=lambda file: file.stat().st_mtime_ns)
        for old in kept[:-_KEPT_WEIGHTS]:
            old.unlink()
