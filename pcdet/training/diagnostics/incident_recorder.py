"""Knows the batch at hand, and records incidents with what `pcdet replay` needs to repeat them."""

import contextlib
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
from pcdet.training.diagnostics.quarantine import Quarantine

_KEPT_WEIGHTS = 3  # files for each rank
_WORTH_REPLAYING = (Cause.NON_FINITE, Cause.SPIKE, Cause.UNKNOWN, Cause.BUG)


def weights_path(output: Path, step: int, rank: int) -> Path:
    """Where the weights are kept that a rank had when it skipped this step."""
    return output / "incident_weights" / f"rank_{rank}_step_{step}.pth"


@dataclass
class IncidentRecorder:
    """Adds the step and the batch's positions to each of a rank's incidents, and keeps the weights for some.

    Attributes:
        incidents: the log that they go to.
        heartbeat: is told of each change of context, for the process that comes after this one.
        quarantine: what has killed earlier processes.
        model: whose weights are kept.
        facts: a checkpoint's `config`, `run` and `scan_profile` entries.
        config_file: whose name the resolved config gets in the output folder.
    """

    incidents: IncidentLog
    heartbeat: Heartbeat
    quarantine: Quarantine
    model: nn.Module
    facts: dict[str, Any]
    config_file: Path

    def __post_init__(self) -> None:
        self._output = self.incidents.path.parent
        self._context = Progress()
        self._has_saved_facts = False

    def set_context(self, progress: Progress, timed: bool = True) -> None:
        """Say what the rank is about to do. The watchdog ends work that is `timed`, and takes too long."""
        self._context = progress
        if timed:
            self.heartbeat.working_on(progress)
        else:
            self.heartbeat.working_untimed_on(progress)

    @contextlib.contextmanager
    def between_batches(self, step: int) -> Iterator[None]:
        """No frame is to blame for what happens in the block. Afterwards the earlier context holds again."""
        earlier = self._context
        self.set_context(Progress(step))
        yield
        self.set_context(earlier)

    def record(self, incident: Incident) -> None:
        """Log the incident as one of the context at hand."""
        context = self._context
        if context.evaluating:
            self.incidents.record(incident, step=context.step, evaluating=True)
            return
        positions = list(context.positions)  # `pcdet replay` goes by these
        if incident.action is Action.ROLL_BACK:  # which is about earlier batches than the one at hand
            positions = []
        self.incidents.record(incident, step=context.step, epoch=context.epoch, positions=positions)
        if incident.cause in _WORTH_REPLAYING and incident.action in (Action.SKIP, Action.STOP):
            self._keep_weights(context.step or 0)

    def record_failed_save(self, error: PcdetError, action: Action = Action.RETRY) -> None:
        """Log a file that could not be written. By default a later save tries again."""
        self.record(Incident(Cause.FAILED_SAVE, action, detail=f"{error.path}: {error.problem}"))

    def save_facts(self) -> None:
        """Write the run's facts to its folder, unless that has been done. A full disk does not end the run."""
        if self._has_saved_facts:
            return
        try:
            save_facts(self._output, self.facts, self.config_file)
            self._has_saved_facts = True
        except PcdetError as error:
            self.record_failed_save(error)

    def counters(self) -> dict[str, float]:
        """For TensorBoard: how many incidents the run has had of each cause, and in all."""
        counts = self.incidents.counts()
        counters: dict[str, float] = {}
        for (cause, _action), count in counts.items():
            tag = f"incidents/{cause}"
            counters[tag] = counters.get(tag, 0) + count
        counters["incidents/total"] = counts.total()
        return counters

    def _keep_weights(self, step: int) -> None:
        """A NaN may not come back with the weights of the nearest checkpoint."""
        rank = self.incidents.rank
        path = weights_path(self._output, step, rank)
        with contextlib.suppress(PcdetError):  # a full disk; `pcdet replay` then says that it takes other weights
            write_checkpoint(path, {"model_state": self.model.state_dict(), "it": step, **self.facts})
        oldest_first = sorted(path.parent.glob(f"rank_{rank}_step_*.pth"), key=lambda file: file.stat().st_mtime_ns)
        for old in oldest_first[:-_KEPT_WEIGHTS]:
            old.unlink()
