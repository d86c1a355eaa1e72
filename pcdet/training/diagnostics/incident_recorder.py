"""Knows the batch at hand, and records incidents with what `pcdet replay` needs to repeat them."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from pcdet.errors import PcdetError
from pcdet.io.checkpoints import write_checkpoint
from pcdet.runtime.incident_log import IncidentLog
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.checkpointing.run_folder import save_facts
from pcdet.training.diagnostics.heartbeat import Heartbeat, Progress
from pcdet.training.diagnostics.post_mortem import Quarantine

_KEPT_WEIGHTS = 3  # files for each rank
_WORTH_REPLAYING = (Cause.NON_FINITE, Cause.SPIKE, Cause.UNKNOWN, Cause.BUG)


def weights_path(output: Path, step: int, rank: int) -> Path:
    return output / "incident_weights" / f"rank_{rank}_step_{step}.pth"


@dataclass
class IncidentRecorder:
    incidents: IncidentLog
    heartbeat: Heartbeat
    quarantine: Quarantine
    model: nn.Module
    facts: dict[str, Any]  # a checkpoint's `config`, `run` and `scan_profile` entries
    config_file: Path

    def __post_init__(self) -> None:
        self._note = Progress()
        self._has_saved_facts = False

    def set_context(self, note: Progress, timed: bool = True) -> None:
        """For incidents, and for the process that comes after this one. The watchdog ends work that is `timed`."""
        self._note = note
        if timed:
            self.heartbeat.working_on(note)
        else:
            self.heartbeat.take_time(note)

    @contextlib.contextmanager
    def between_batches(self, step: int) -> Iterator[None]:
        """No frame is to blame for what happens in the block. Afterwards the earlier note holds again."""
        earlier = self._note
        self.set_context(Progress(step))
        yield
        self.set_context(earlier)

    def record(self, incident: Incident) -> None:
        note = self._note
        if note.evaluating:
            self.incidents.record(incident, step=note.step, evaluating=True)
            return
        # `pcdet replay` goes by the positions, and a roll-back is about earlier batches than the one at hand.
        positions = [] if incident.action is Action.ROLL_BACK else list(note.positions)
        self.incidents.record(incident, step=note.step, epoch=note.epoch, positions=positions)
        if incident.cause in _WORTH_REPLAYING and incident.action in (Action.SKIP, Action.STOP):
            self._keep_weights(note.step or 0)

    def record_failed_save(self, error: PcdetError, action: Action = Action.RETRY) -> None:
        self.record(Incident(Cause.FAILED_SAVE, action, detail=f"{error.path}: {error.problem}"))

    def save_facts(self) -> None:
        """Unless that has been done. A full disk does not keep a run from going on."""
        if self._has_saved_facts:
            return
        try:
            save_facts(self.incidents.path.parent, self.facts, self.config_file)
            self._has_saved_facts = True
        except PcdetError as error:
            self.record_failed_save(error)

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
        with contextlib.suppress(PcdetError):  # a full disk; `pcdet replay` then says that it takes other weights
            write_checkpoint(path, {"model_state": self.model.state_dict(), "it": step, **self.facts})
        kept = sorted(path.parent.glob(f"rank_{rank}_step_*.pth"), key=lambda file: file.stat().st_mtime_ns)
        for old in kept[:-_KEPT_WEIGHTS]:
            old.unlink()
