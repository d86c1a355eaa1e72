"""Loads batches ahead, in worker processes.

torch's DataLoader reports a dead worker from a signal handler, which could interrupt an optimiser's update, and it
needs `/dev/shm`, which is small in containers. The standard process pool waits for ever if a worker dies while it
sends. So each worker has a pipe of its own, which its death closes, and a `SharedBuffer` for the large arrays.
"""

import contextlib
import itertools
import multiprocessing
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import cast

import torch

from pcdet.datasets.loading.frame_dataset import FrameDataset, LoadedBatch, Request, Sample
from pcdet.datasets.loading.messages import receive, send
from pcdet.datasets.loading.shared_buffer import SharedBuffer
from pcdet.datasets.loading.worker_process import serve
from pcdet.models import Batch
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.runtime.prefetch import StagedBatch, pinned_array
from pcdet.structures.fields import all_declarations

_BATCHES_AHEAD = 2  # for each worker
_KILL_PATIENCE = 5.0  # seconds; a process that waits for a dead disk may not even die


def load_batches(
    samples: FrameDataset,
    requests: Iterable[Request],
    workers: int,
    patience: float | None = None,
    on_restart: Callable[[], None] = lambda: None,
    device: torch.device | None = None,
) -> Generator[LoadedBatch, None, None]:
    """Yield the batches in order, the same for any number of workers. Close the generator to end the workers.

    If a worker dies, as under the kernel's out-of-memory killer, half as many take over. If a batch has not come in
    time, new workers get one try at it without a limit. The next batch carries the incident.

    Args:
        samples: It is copied to every worker.
        requests: They are drawn a few ahead of the batch that is yielded.
        workers: The number of processes. With none, this process loads each batch when it is asked for.
        patience: The seconds to wait for a batch, or None for no limit.
        on_restart: Called before workers are replaced.
        device: Where the batches will be used. For a GPU, those of workers lie in pinned memory, and the upload of
            the next one begins as each is yielded. `pcdet.runtime.prefetch.to_device` completes it.
    """
    gpu = None
    if device is not None and device.type == "cuda":
        gpu = device
    upcoming = iter(requests)
    unanswered: deque[Request] = deque()  # new workers are asked for these again
    incidents: list[Incident] = []
    time_limit = patience  # for the batch that comes next

    while workers:
        with _start_workers(samples, workers, gpu) as turns:
            answers = deque(next(turns).ask(request) for request in unanswered)
            while True:
                for request in itertools.islice(upcoming, _BATCHES_AHEAD * workers - len(unanswered)):
                    unanswered.append(request)
                    answers.append(next(turns).ask(request))
                if not unanswered:
                    return

                answer = answers.popleft()
                if not wait([answer], time_limit).done:
                    time_limit = None
                    incidents.append(_hang_incident(samples.frames(unanswered[0])))
                    break
                loaded = answer.result()
                if loaded is None:
                    workers //= 2
                    incidents.append(_death_incident(workers))
                    break

                unanswered.popleft()
                if gpu and answers:
                    _start_upload(answers[0], gpu)
                yield loaded._replace(incidents=incidents + loaded.incidents)
                incidents = []
                time_limit = patience
            on_restart()

    for request in itertools.chain(unanswered, upcoming):
        loaded = samples.load(request)
        yield loaded._replace(incidents=incidents + loaded.incidents)
        incidents = []


def _start_upload(answer: Future[LoadedBatch | None], gpu: torch.device) -> None:
    """Only if the batch is there already. Any trouble with it waits for its turn."""
    if not answer.done() or answer.exception():
        return
    loaded = answer.result()
    if loaded is not None and loaded.batch is not None:
        cast(StagedBatch, loaded.batch).start_upload(gpu)


class _Worker:
    """A process, and a thread that talks to it and collates its frames while training goes on."""

    def __init__(self, dataset: FrameDataset, gpu: torch.device | None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, worker_end = context.Pipe()
        self._buffer = SharedBuffer.create()
        self._process = context.Process(target=serve, args=(worker_end, self._buffer), daemon=True)
        self._process.start()
        worker_end.close()  # so that the pipe closes when the process dies
        self._thread = ThreadPoolExecutor(1)
        self._dataset = dataset
        self._gpu = gpu
        self._has_sent_dataset = False

    def ask(self, request: Request) -> Future[LoadedBatch | None]:
        """Queue a request. The answer is None if the process has died, or there was no memory to receive its frames."""
        return self._thread.submit(self._exchange, request)

    def close(self) -> None:
        """Kill the process. If it does not die, the thread is left behind too, rather than waited for."""
        self._process.kill()
        self._process.join(_KILL_PATIENCE)
        has_ended = not self._process.is_alive()
        self._thread.shutdown(wait=has_ended, cancel_futures=True)
        if has_ended:
            self._pipe.close()
            self._buffer.close()

    def _exchange(self, request: Request) -> LoadedBatch | None:
        try:
            self._send_dataset_once()
            self._pipe.send(request)
            answers = [self._receive_sample() for _ in request.positions]
        except (EOFError, OSError, MemoryError):
            self._process.kill()  # the rest of its message would be taken for the next one
            return None
        samples = []
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
            samples.append(answer)
        return self._collate(request, samples)

    def _receive_sample(self) -> Sample | Exception:
        answer: Sample | Exception = receive(self._pipe)
        if isinstance(answer, Exception) or answer.frame is None:
            return answer
        return answer._replace(frame=self._buffer.fetch(answer.frame))

    def _collate(self, request: Request, samples: list[Sample]) -> LoadedBatch:
        """This is the one copy of the large arrays that the training process makes."""
        if self._gpu is None:
            return self._dataset.assemble(request, samples)
        loaded = self._dataset.assemble(request, samples, partial(pinned_array, self._gpu))
        if loaded.batch is None:
            return loaded
        return loaded._replace(batch=cast(Batch, StagedBatch(loaded.batch)))

    def _send_dataset_once(self) -> None:
        if self._has_sent_dataset:
            return
        # A spawned process imports only what it unpickles, which need not be the code that declared a field.
        self._pipe.send(all_declarations())
        send(self._pipe, self._dataset)
        self._has_sent_dataset = True


@contextlib.contextmanager
def _start_workers(dataset: FrameDataset, count: int, gpu: torch.device | None) -> Iterator[Iterator[_Worker]]:
    """New workers, in endless turns. They end with the block."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(_Worker(dataset, gpu))) for _ in range(count)]
        yield itertools.cycle(workers)


def _hang_incident(frames: list[str]) -> Incident:
    detail = "a loader worker made no progress within HANG_TIMEOUT; new ones take over"
    return Incident(Cause.HANG, Action.RESTART, frames, detail=detail)


def _death_incident(workers_left: int) -> Incident:
    return Incident(Cause.WORKER_DEATH, Action.RESTART, detail=f"going on with {workers_left} workers")
