"""Checkpoint files: ours, which `torch.load(weights_only=True)` opens, and OpenPCDet's."""

import copy
import io
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import pcdet
from pcdet.errors import CheckpointError
from pcdet.io.atomic import write_bytes
from pcdet.io.pickles import NUMPY_GLOBALS

FORMAT_VERSION = 1

# OpenPCDet's optimiser state holds numpy scalars.
_NUMPY_SCALARS: list[Any] = [
    *((value, name) for name, value in NUMPY_GLOBALS.items() if name.endswith(("scalar", "dtype"))),
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")),
]


class DamagedCheckpointError(CheckpointError):
    """The file cannot be parsed at all."""


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    """`content` holds tensors and built-in types only."""
    # Through memory, because torch reports a full disk as an obscure RuntimeError.
    buffer = io.BytesIO()
    versions = {"format_version": FORMAT_VERSION, "version": f"pcdet+{pcdet.__version__}"}
    try:
        torch.save(versions | on_cpu(content), buffer)
    except MemoryError as error:
        raise CheckpointError("cannot write the file (out of memory)", path=path, fix="free some memory") from error
    write_bytes(path, buffer.getbuffer())


def on_cpu(value: Any) -> Any:
    """So that the file opens on a machine without the device."""
    if isinstance(value, dict):
        moved = copy.copy(value)  # keeps a state dict's module versions
        moved.update({key: on_cpu(item) for key, item in value.items()})
        return moved
    return value.cpu() if isinstance(value, torch.Tensor) else value


def read_checkpoint(path: Path, needs_weights: bool = True) -> dict[str, Any]:
    """Load onto the CPU, running no code. The result has `model_state`, and may have more."""
    if not path.is_file():
        raise CheckpointError("no such checkpoint file", path=path, fix="give a .pth file from a run's ckpt folder")
    try:
        with torch.serialization.safe_globals(_NUMPY_SCALARS), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols, for files that then fail anyway
            content = torch.load(path, map_location="cpu", weights_only=True)
        if isinstance(content, dict) and "format_version" in content:
            _verify_checksums(path)
    except MemoryError:  # the file may be sound
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            problem = f"the checkpoint names {refused[1]}, and loading that could run code"
            fix = "if you trust it, load it yourself and save {'model_state': weights} to a new file"
            raise CheckpointError(problem, path=path, fix=fix) from error
        problem = "the file is damaged, cut off, or not a checkpoint"
        raise DamagedCheckpointError(problem, path=path, fix="copy it again, or use another one") from error
    weights = content.get("model_state", None if needs_weights else {}) if isinstance(content, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(value, torch.Tensor) for value in weights.values()):
        fix = "give a checkpoint of pcdet or OpenPCDet, or save yours as {'model_state': model.state_dict()}"
        raise CheckpointError("the file has no `model_state` of tensors", path=path, fix=fix)
    if content.get("format_version", FORMAT_VERSION) not in range(1, FORMAT_VERSION + 1):
        problem = f"the checkpoint has format {content['format_version']}, and this pcdet reads up to {FORMAT_VERSION}"
        raise CheckpointError(problem, path=path, fix="upgrade pcdet")
    return content


def _verify_checksums(path: Path) -> None:
    """torch writes them, but would load a flipped bit without a word."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum for {damaged}")
