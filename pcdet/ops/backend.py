"""Chooses the implementation of the operators."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from pcdet.errors import ConfigError

_PACKAGES = {"torch": "pcdet.ops.reference", "cpu": "pcdet.ops.cpu"}
_forced: str | None = None


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the block on `auto`, `torch` or `cpu`, whatever `PCDET_BACKEND` says."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def backend_name(device: torch.device) -> str:
    name = _forced or os.environ.get("PCDET_BACKEND") or "auto"
    if name != "auto" and name not in _PACKAGES:
        raise ConfigError(f"there is no backend named {name!r}", fix="set PCDET_BACKEND to auto, torch or cpu")
    if name == "cpu" and device.type != "cpu":
        raise ConfigError(f"the cpu backend cannot run on {device}", fix="set PCDET_BACKEND to auto or torch")
    return name if name != "auto" else "cpu" if device.type == "cpu" else "torch"


def backend_for(tensor: torch.Tensor) -> ModuleType:
    """The package whose functions serve this tensor. Every backend has the same ones."""
    return importlib.import_module(_PACKAGES[backend_name(tensor.device)])
