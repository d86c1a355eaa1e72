"""Loads batches ahead, in worker processes.

torch's DataLoader reports a dead worker from a signal handler, which could interrupt an optimiser's update, and
it needs shared memory, which containers lack. A process pool has neither problem.
"""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import numpy as np
import torch

from pcdet.datasets.samples import Loaded, Request, Samples
from pcdet.runtime.incidents import Action, Cause, Incident

_AHEAD = 2  # batches for each worker
_worker_samples: Samples


def load_batches(samples: Samples, requests: Iterable[Request], workers: int) -> Generator[Loaded, None, None]:
    """The batches in order, the same for any number of workers. Close the generator to end the workers.

    If a worker dies, as under the kernel's out-of-memory killer, half as many take over.
    """
    upcoming, asked = iter(requests), deque[Request]()
    incidents: list[Incident] = []
    while workers:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (samples,))
        try:
            futures: deque[Future[Loaded]] = deque(pool.submit(_load, request) for request in asked)
            while True:
                for request in itertools.islice(upcoming, _AHEAD * workers - len(asked)):
                    asked.append(request)
                    futures.append(pool.submit(_load, request))
                if not asked:
                    return
                loaded = _converted(futures.popleft().result(), np.ndarray, torch.from_numpy)
                asked.popleft()
                yield loaded._replace(incidents=incidents + loaded.incidents)
                incidents = []
        except (BrokenProcessPool, BrokenPipeError):
            workers //= 2
            incidents.append(Incident(Cause.WORKER_DEATH, Action.RESTART, detail=f"going on with {workers} workers"))
        finally:
            pool.shutdown(cancel_futures=True)
    for request in itertools.chain(asked, upcoming):
        loaded = samples.load(request)
        yield loaded._replace(incidents=incidents + loaded.incidents)
        incidents = []


def _start_worker(samples: Samples) -> None:
    global _worker_samples
    _worker_samples = samples
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _load(request: Request) -> Loaded:
    # As arrays, because torch would send tensors through shared memory.
    return _converted(_worker_samples.load(request), torch.Tensor, torch.Tensor.numpy)


def _converted(loaded: Loaded, kind: type, convert: Any) -> Loaded:
    if loaded.batch is None:
        return loaded
    batch: Any = {key: convert(value) if isinstance(value, kind) else value for key, value in loaded.batch.items()}
    return loaded._replace(batch=batch)
