"""Loading during a training run: on record, open to signals, and with a limit on the frames that it may lose."""

from collections.abc import Generator, Iterable, Iterator

from pcdet.datasets.loading.frame_dataset import FrameDataset, LoadedBatch, Request
from pcdet.datasets.loading.workers import load_batches
from pcdet.errors import TrainingStopped
from pcdet.evaluation.evaluator import Feed
from pcdet.models import Detector
from pcdet.runtime.devices import device_of
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.diagnostics.heartbeat import Progress
from pcdet.training.diagnostics.incident_recorder import IncidentRecorder
from pcdet.training.interruption import Interruption

_WORKER_PATIENCE = 0.9  # of HANG_TIMEOUT, so that a stalled worker is replaced before the watchdog strikes
_MOST_LOST = 0.5  # share of the frames


class WatchedFeed(Feed):
    """Gets batches from the loader. A stalled worker is replaced, and a signal ends any wait for a batch."""

    def __init__(self, recorder: IncidentRecorder, interruption: Interruption, hang_timeout: float) -> None:
        self._recorder = recorder
        self._interruption = interruption
        self._patience = _WORKER_PATIENCE * hang_timeout

    def open(
        self, model: Detector, samples: FrameDataset, requests: Iterable[Request], workers: int
    ) -> Generator[LoadedBatch, None, None]:
        """Start loading. New workers get the watchdog's whole time for their batch."""
        renew = self._recorder.heartbeat.renew
        return load_batches(samples.for_model(model), requests, workers, self._patience, renew, device_of(model))

    def next(self, batches: Iterator[LoadedBatch], frames: list[str]) -> LoadedBatch | None:
        """The next batch, or None once a signal has come."""
        return self._interruption.unless_requested(lambda: next(batches))


class ValidationFeed(WatchedFeed):
    """For the validation after `step`. It also puts each batch's frames on record, in case they kill the process."""

    def __init__(self, recorder: IncidentRecorder, interruption: Interruption, hang_timeout: float, step: int) -> None:
        super().__init__(recorder, interruption, hang_timeout)
        self._step = step

    def without(self) -> frozenset[str]:
        """The frames that have killed the process in an earlier validation."""
        return frozenset(self._recorder.quarantine.evaluation)

    def next(self, batches: Iterator[LoadedBatch], frames: list[str]) -> LoadedBatch | None:
        """The batch of these frames, or None once a signal has come."""
        self._recorder.set_context(Progress(self._step, frames=frames, evaluating=True))
        return super().next(batches, frames)


def failed_loads(loaded: LoadedBatch) -> list[Incident]:
    """The incidents that cost a frame which would otherwise have been trained on."""
    return [
        incident
        for incident in loaded.incidents
        if incident.cause is Cause.UNREADABLE or incident.action is Action.SKIP
    ]


class LostFrames:
    """The training frames that some rank could not load. Give it the failures of all ranks, on every rank."""

    def __init__(self, total_frames: int) -> None:
        self._total_frames = total_frames
        self._lost: set[str] = set()

    def add(self, failures: list[Incident]) -> None:
        """Count one step's `failed_loads`.

        Raises:
            TrainingStopped: once more than half of the frames are lost.
        """
        for failure in failures:
            self._lost.update(failure.frames)
        if len(self._lost) <= _MOST_LOST * self._total_frames:
            return
        latest = failures[-1]
        fix = "restore them, and run the same command again"
        if latest.cause is Cause.OUT_OF_MEMORY:
            fix = "free some memory or lower --workers, and run the same command again"
        first_line = latest.detail.partition("\n")[0]
        problem = f"{len(self._lost)} of {self._total_frames} frames are unreadable. The latest: {first_line}"
        raise TrainingStopped(problem, fix=fix)
