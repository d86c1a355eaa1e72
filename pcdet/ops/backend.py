"""Which backend runs the operators.

`auto` picks by the tensor's device: `cpu` (numba) on the host, `cuda` (Triton) on an NVIDIA GPU, and `torch` (the
plain reference) anywhere else. `use_backend` or the variable `PCDET_BACKEND` forces one, or `spconv`.
"""

import importlib
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Literal, get_args

import torch

from pcdet.console import log
from pcdet.errors import ConfigError
from pcdet.ops.self_check import summarise_error
from pcdet.ops.triton_setup import fix_for, start_triton

BackendName = Literal["auto", "torch", "cpu", "cuda", "spconv"]
BACKEND_NAMES: tuple[str, ...] = get_args(BackendName)
REFERENCE_BACKEND = "torch"


@dataclass(eq=False)
class _Block:
    """One open `use_backend` block. It is removed by identity, so blocks may end in any order."""

    backend: str


_main_thread_blocks: list[_Block] = []


class _ThreadState(threading.local):
    """The calling thread's open blocks, outermost first."""

    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        if threading.current_thread() is threading.main_thread():
            self.blocks = _main_thread_blocks


_this_thread = _ThreadState()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the operators of a `with` block on one backend, whatever `PCDET_BACKEND` says.

    A block belongs to the thread that opened it. A thread that is in no block follows the main thread's, for as long
    as that is open: so a pool of workers, and autograd's threads, compute as the program that started them does. An
    operator's backward runs on the backend of its forward, on any thread and after the block too.

    Args:
        name: `auto`, `torch`, `cpu`, `cuda` or `spconv`. With any other, operators raise a `ConfigError`.
    """
    block = _Block(name)
    blocks = _this_thread.blocks
    blocks.append(block)
    try:
        yield
    finally:
        blocks.remove(block)


def requested_backend() -> str:
    """The backend that is asked for at this point, by `use_backend` or else by `PCDET_BACKEND`.

    To continue a piece of work later or on another thread, keep this name and pass it to `use_backend` there.

    Returns:
        `auto`, `torch`, `cpu`, `cuda` or `spconv`.

    Raises:
        ConfigError: if there is no backend of that name.
    """
    name = _forced_backend() or os.environ.get("PCDET_BACKEND") or "auto"
    if name not in BACKEND_NAMES:
        raise ConfigError(f"there is no backend named {name!r}", fix=f"use one of {', '.join(BACKEND_NAMES)}")
    return name


def _forced_backend() -> str | None:
    """That of this thread's innermost block, or else of the main thread's."""
    blocks = _main_thread_blocks + _this_thread.blocks  # a copy, since the main thread may leave its block meanwhile
    if not blocks:
        return None
    return blocks[-1].backend


def on_the_host() -> AbstractContextManager[None]:
    """A block for work that a run on a GPU leaves to the CPU, so that Triton's interpreter does not take it on."""
    if requested_backend() == "cuda":
        return use_backend("auto")  # not `cpu`, which would refuse the GPU tensors of a thread that follows this one
    return nullcontext()


def is_interpreting() -> bool:
    """Whether Triton's interpreter runs the GPU kernels, on tensors of any device."""
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on")


def backend_name(device: torch.device) -> str:
    """The backend that is meant to serve tensors on `device`. It is never `auto`.

    Under `cuda`, tensors on the host still go to the CPU's kernels: the data pipeline and the metric run there.
    """
    name = requested_backend()
    if name == "cpu" and device.type != "cpu":
        raise ConfigError(f"the cpu backend cannot run on {device}", fix="use the auto or the torch backend")
    if name == "auto" or (name == "cuda" and not is_interpreting()):
        return _native_backend(device)
    return name


def _native_backend(device: torch.device) -> str:
    if device.type in ("cpu", "cuda"):
        return device.type
    return REFERENCE_BACKEND


def fallback_order(device: torch.device) -> list[str]:
    """The backends to try for tensors on `device`, best first. The last is the reference, which takes everything."""
    order = [backend_name(device)]
    if order[-1] == "spconv":  # it has only the convolution's products
        order.append(_native_backend(device))
    if order[-1] != REFERENCE_BACKEND:
        order.append(REFERENCE_BACKEND)
    return order


@cache
def load_backend(name: str) -> bool:
    """Imports the library that a backend rests on, and says whether the backend can be used.

    Triton is picked by `auto` without being asked for, so its absence is only a warning, given once.

    Raises:
        ConfigError: if the backend is `spconv`, and that is not installed.
    """
    if name == "spconv":
        importlib.import_module("pcdet.ops.spconv_products")
    if name == "cuda":
        try:
            start_triton(on_gpu=torch.cuda.is_available() and not is_interpreting())
        except Exception as error:  # a broken install can raise anything
            log.warning(
                f"The cuda backend needs Triton, which did not load ({summarise_error(error)}). "
                f"All operators fall back to the {REFERENCE_BACKEND} backend, which is slower.\n"
                f"  fix: {fix_for(error)}"
            )
            return False
    return True


def check_backend(device: torch.device) -> None:
    """Raises a `ConfigError` unless a model on `device` will get the backend that was asked for."""
    if requested_backend() not in ("auto", backend_name(device)):
        fix = "use a GPU or the auto backend, or set TRITON_INTERPRET=1 to interpret the GPU kernels"
        raise ConfigError(f"the cuda backend cannot run on {device}", fix=fix)
    for name in fallback_order(device):
        load_backend(name)


def serving_backend(device: torch.device) -> str:
    """The backend that runs on `device`: another than `backend_name` if that one did not load."""
    return next(name for name in fallback_order(device) if load_backend(name))
