"""Loads batches ahead, in worker processes.

torch's DataLoader reports a dead worker from a signal handler, which could interrupt an optimiser's update, and it
needs shared memory, which containers lack. The standard process pool waits for ever if a worker dies while it sends.
So each worker has a pipe of its own, which its death closes. It sends one frame at a time, so that its memory does
not grow with the batch.
"""

import contextlib
import ctypes
import io
import itertools
import mmap
import multiprocessing
import pickle
import platform
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from pcdet.datasets.loading.frame_dataset import Drawn, FrameDataset, LoadedBatch, Request
from pcdet.errors import PcdetError
from pcdet.ops import Voxels
from pcdet.runtime.incidents import Action, Cause, Incident
from pcdet.streams import forgiving_standard_streams
from pcdet.structures.geometry import Array

_AHEAD = 2  # batches for each worker
_KILL_PATIENCE = 5.0  # seconds; a process that waits for a dead disk may not even die


def load_batches(
    samples: FrameDataset,
    requests: Iterable[Request],
    workers: int,
    patience: float | None = None,
    on_restart: Callable[[], None] = lambda: None,
) -> Generator[LoadedBatch, None, None]:
    """The batches in order, the same for any number of workers. Close the generator to end the workers.

    If a worker dies, as under the kernel's out-of-memory killer, half as many take over. If a batch has not come
    after `patience` seconds, new workers get one try at it without a limit. Both call `on_restart`.
    """
    upcoming = iter(requests)
    asked = deque[Request]()
    incidents: list[Incident] = []
    has_stalled = False  # at the batch that comes next
    while workers:
        with contextlib.ExitStack() as stack:
            turns = itertools.cycle([stack.enter_context(contextlib.closing(_Worker(samples))) for _ in range(workers)])
            answers = deque(next(turns).ask(request) for request in asked)
            while True:
                for request in itertools.islice(upcoming, _AHEAD * workers - len(asked)):
                    asked.append(request)
                    answers.append(next(turns).ask(request))
                if not asked:
                    return
                answer = answers.popleft()
                if not wait([answer], None if has_stalled else patience).done:
                    has_stalled = True
                    detail = "a loader worker made no progress within HANG_TIMEOUT; new ones take over"
                    incidents.append(Incident(Cause.HANG, Action.RESTART, samples.frames(asked[0]), detail=detail))
                    break
                if (loaded := answer.result()) is None:
                    workers //= 2
                    detail = f"going on with {workers} workers"
                    incidents.append(Incident(Cause.WORKER_DEATH, Action.RESTART, detail=detail))
                    break
                asked.popleft()
                yield loaded._replace(incidents=incidents + loaded.incidents)
                incidents = []
                has_stalled = False
            on_restart()
    for request in itertools.chain(asked, upcoming):
        loaded = samples.load(request)
        yield loaded._replace(incidents=incidents + loaded.incidents)
        incidents = []


class _Worker:
    """A process, and a thread that talks to it while training goes on."""

    def __init__(self, samples: FrameDataset) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self._thread, self._samples, self._introduced = ThreadPoolExecutor(1), samples, False

    def ask(self, request: Request) -> Future[LoadedBatch | None]:
        """The answer is None if the process has died, or there was no memory to hear it out."""
        return self._thread.submit(self._exchange, request)

    def close(self) -> None:
        self._process.kill()
        self._process.join(_KILL_PATIENCE)
        has_ended = not self._process.is_alive()
        self._thread.shutdown(wait=has_ended, cancel_futures=True)
        if has_ended:
            self._pipe.close()

    def _exchange(self, request: Request) -> LoadedBatch | None:
        drawn: list[Drawn] = []
        try:
            if not self._introduced:
                _send(self._pipe, self._samples)
                self._introduced = True
            self._pipe.send(request)
            while len(drawn) < len(request.positions):
                drawn.append(_receive(self._pipe))
        except (EOFError, OSError, MemoryError):
            self._process.kill()  # the rest of its message would be taken for the next one
            return None
        for answer in drawn:
            if isinstance(answer, Exception):
                raise answer
        return self._samples.assemble(request, drawn)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """An array that maps a whole file travels as that file's name, and voxels as arrays."""
        if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap):
            return np.load, (value.filename, "r")
        if isinstance(value, Voxels):
            return _voxels, tuple(own.numpy() for own in value)
        return NotImplemented


def _voxels(*arrays: Array) -> Voxels:
    return Voxels(*map(torch.from_numpy, arrays))


def _send(pipe: Connection, value: object) -> None:
    """Arrays go straight from their own memory. A pickle would hold a second copy."""
    outline, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(outline, protocol=5, buffer_callback=buffers.append).dump(value)
    views = [buffer.raw() for buffer in buffers]
    pipe.send((outline.getvalue(), [len(view) for view in views]))
    for view in filter(len, views):
        pipe.send_bytes(view)


def _receive(pipe: Connection) -> Any:
    outline, sizes = pipe.recv()
    buffers = [bytearray(size) for size in sizes]
    for buffer in filter(len, buffers):
        pipe.recv_bytes_into(buffer)
    return pickle.loads(outline, buffers=buffers)


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    torch.set_num_threads(1)
    _give_back_large_arrays()
    _die_with_parent()
    # The parent is gone, or else it takes this process's end for a death, and goes on with fewer.
    with forgiving_standard_streams(), contextlib.suppress(EOFError, OSError, MemoryError):
        samples = _receive(pipe)
        while request := pipe.recv():
            for position in request.positions:
                _send(pipe, _answer(samples, request, position))


def _die_with_parent() -> None:
    """A worker that is stalled would never see its pipe close."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, int(signal.SIGKILL))


def _give_back_large_arrays() -> None:
    """glibc would keep freed blocks of up to 32 MB, which on nuScenes is 80 MB more for each worker."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 4 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 8 << 20)


def _answer(samples: FrameDataset, request: Request, position: int) -> Drawn | Exception:
    try:
        return samples.draw(request, position)
    except PcdetError as error:
        return error
    except Exception:
        return RuntimeError(f"in a loader worker:\n{traceback.format_exc().rstrip()}")
