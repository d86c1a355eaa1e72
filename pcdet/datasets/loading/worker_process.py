"""What runs inside a loader worker.

The worker receives the declarations of fields and the data set, once. Then it answers each request with one message
for each of its positions, so that its memory does not grow with the batch. The large arrays go into the
shared buffer.
"""

import contextlib
import ctypes
import platform
import signal
import sys
import traceback
from multiprocessing.connection import Connection

import torch

from pcdet.datasets.loading.frame_dataset import FrameDataset, Request, Sample
from pcdet.datasets.loading.messages import receive, send
from pcdet.datasets.loading.shared_buffer import SharedBuffer
from pcdet.errors import PcdetError
from pcdet.streams import forgiving_standard_streams
from pcdet.structures.fields import add_declarations

# From Linux's and glibc's headers.
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def serve(pipe: Connection, buffer: SharedBuffer) -> None:
    """Answer requests until the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    torch.set_num_threads(1)
    _give_back_large_arrays()
    _die_with_parent()
    # After these errors the parent is gone, or else it takes this process's end for a death, and goes on with fewer.
    with forgiving_standard_streams(), contextlib.suppress(EOFError, OSError, MemoryError):
        add_declarations(pipe.recv())
        dataset = receive(pipe)
        while True:
            request = pipe.recv()
            buffer.start_batch()
            for position in request.positions:
                send(pipe, _sample_or_error(dataset, request, position, buffer))


def _sample_or_error(
    dataset: FrameDataset, request: Request, position: int, buffer: SharedBuffer
) -> Sample | Exception:
    """An error is sent to the parent, which raises it. Pickling drops a traceback, so a bug's goes as text."""
    try:
        sample = dataset.draw(request, position)
    except PcdetError as error:
        return error
    except Exception:
        return RuntimeError(f"in a loader worker:\n{traceback.format_exc().rstrip()}")
    return sample._replace(frame=sample.frame and buffer.stow(sample.frame))


def _die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends. A stalled worker would never see its pipe close."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _give_back_large_arrays() -> None:
    """glibc would keep freed blocks of up to 32 MB, which on nuScenes is 80 MB more for each worker."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)
