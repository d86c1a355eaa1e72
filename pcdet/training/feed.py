"""Loading during a training run: on record, open to signals, and with a limit on the frames that it may lose."""

from collections.abc import Generator, Iterable, Iterator

from pcdet.datasets.loading.frame_dataset import FrameDataset, LoadedBatch, Request
from pcdet.datasets.loading.workers import load_batches
from pcdet.errors import TrainingStopped
from pcdet.evaluation.evaluator import Feed
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.training.diagnostics.heartbeat import Progress
from pcdet.training.diagnostics.incident_recorder import IncidentRecorder
from pcdet.training.interruption import Interruption

_WORKER_PATIENCE = 0.9  # of HANG_TIMEOUT, so that a stalled worker is replaced before the watchdog strikes
_MOST_LOST = 0.5  # share of the frames


class WatchedFeed(Feed):
    """A stalled worker is replaced, and a signal ends any wait for a batch."""

    def __init__(self, evidence: IncidentRecorder, interruption: Interruption, hang_timeout: float) -> None:
        self._evidence = evidence
        self._interruption = interruption
        self._patience = _WORKER_PATIENCE * hang_timeout

    def open(
        self, samples: FrameDataset, requests: Iterable[Request], workers: int
    ) -> Generator[LoadedBatch, None, None]:
        return load_batches(samples, requests, workers, self._patience, self._evidence.heartbeat.renew)

    def next(self, batches: Iterator[LoadedBatch], frames: list[str]) -> LoadedBatch | None:
        return self._interruption.unless_requested(lambda: next(batches))


class ValidationFeed(WatchedFeed):
    """For the validation after `step`."""

    def __init__(self, evidence: IncidentRecorder, interruption: Interruption, hang_timeout: float, step: int) -> None:
        super().__init__(evidence, interruption, hang_timeout)
        self._step = step

    def without(self) -> frozenset[str]:
        return frozenset(self._evidence.quarantine.evaluation)

    def next(self, batches: Iterator[LoadedBatch], frames: list[str]) -> LoadedBatch | None:
        self._evidence.set_context(Progress(self._step, frames=frames, evaluating=True))
        return super().next(batches, frames)


def failed_loads(loaded: LoadedBatch) -> list[Incident]:
    """The incidents that cost a frame which would otherwise have been trained on."""
    return [own for own in loaded.incidents if own.cause is Cause.UNREADABLE or own.action is Action.SKIP]


class LostFrames:
    """The training frames that some rank could not load. Give it the failures of all ranks, on every rank."""

    def __init__(self, frames: int) -> None:
        self._frames = frames
        self._lost: set[str] = set()

    def add(self, failures: list[Incident]) -> None:
        """Raises `TrainingStopped` past half of the frames."""
        self._lost.update(frame for failure in failures for frame in failure.frames)
        if len(self._lost) <= _MOST_LOST * self._frames:
            return
        latest = failures[-1]
        fix = "restore them, and run the same command again"
        if latest.cause is Cause.OUT_OF_MEMORY:
            fix = "free some memory or lower --workers, and run the same command again"
        cause = latest.detail.partition("\n")[0]
        problem = f"{len(self._lost)} of {self._frames} frames are unreadable. The latest: {cause}"
        raise TrainingStopped(problem, fix=fix)
