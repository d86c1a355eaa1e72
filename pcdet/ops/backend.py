"""Chooses the implementation of the operators."""

import importlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, Literal, get_args

import torch

from pcdet.errors import ConfigError
from pcdet.ops import reference
from pcdet.ops.checked import Checked, interpreting

BackendName = Literal["auto", "torch", "cpu", "cuda", "spconv"]
_forced: str | None = None


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the block on `auto`, `torch`, `cpu`, `cuda` or `spconv`, whatever `PCDET_BACKEND` says."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def on_the_host() -> AbstractContextManager[None]:
    """For work that a run on a GPU leaves to the CPU, so that the interpreter does not take it on either."""
    return use_backend("cpu") if requested_backend() == "cuda" else nullcontext()


def requested_backend() -> str:
    name = _forced or os.environ.get("PCDET_BACKEND") or "auto"
    if name not in get_args(BackendName):
        raise ConfigError(f"there is no backend named {name!r}", fix=f"use one of {', '.join(get_args(BackendName))}")
    return name


def backend_name(device: torch.device) -> str:
    """Under `cuda`, tensors on the host still go to the CPU's kernels: the data pipeline and the metric run there."""
    name = requested_backend()
    if name == "cpu" and device.type != "cpu":
        raise ConfigError(f"the cpu backend cannot run on {device}", fix="use the auto or the torch backend")
    return _native(device.type) if name == "auto" or (name == "cuda" and not interpreting()) else name


def check_backend(device: torch.device) -> None:
    """Raise unless a model on `device` will get the backend that was asked for."""
    if requested_backend() not in ("auto", backend_name(device)):
        fix = "use a GPU or the auto backend, or set TRITON_INTERPRET=1 to interpret the GPU kernels"
        raise ConfigError(f"the cuda backend cannot run on {device}", fix=fix)
    _load(backend_name(device), device.type)


def serving_backend(device: torch.device) -> str:
    """The name of the one that runs: another than `backend_name` if that did not load."""
    backend = _load(backend_name(device), device.type)
    return backend.fallback_name if isinstance(backend, Checked) and backend.kernels is None else backend_name(device)


def backend_for(tensor: torch.Tensor) -> Any:
    """What serves this tensor. Every backend has the functions of `pcdet.ops.reference`."""
    return _load(backend_name(tensor.device), tensor.device.type)


def _native(device_type: str) -> str:
    return device_type if device_type in ("cpu", "cuda") else "torch"


@cache
def _load(name: str, device_type: str) -> Any:
    if name == "cpu":
        return importlib.import_module("pcdet.ops.cpu")
    if name == "spconv":
        products = importlib.import_module("pcdet.ops.spconv_products")
        native = _native(device_type)
        return Checked(name, products, native, _load(native, device_type), products.accepts)
    if name == "cuda":
        return Checked.of_module(name, "ops_cuda", "torch", reference)
    return reference
