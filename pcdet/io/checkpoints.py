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
from pcdet.io.msmdfusion_checkpoint import convert_msmdfusion, is_released_msmdfusion
from pcdet.io.pickles import NUMPY_GLOBALS

FORMAT_VERSION = 1

# What torch needs to load numpy scalars, which OpenPCDet's optimiser state holds.
_NUMPY_SCALARS: list[Any] = [
    (value, name) for name, value in NUMPY_GLOBALS.items() if name.endswith(("scalar", "dtype"))
]
_NUMPY_SCALARS += [type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")]


class DamagedCheckpointError(CheckpointError):
    """The file cannot be parsed at all."""


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    """Save `content`, which holds tensors and built-in types only, atomically and with pcdet's version."""
    versions = {"format_version": FORMAT_VERSION, "version": f"pcdet+{pcdet.__version__}"}
    # Through memory, because torch reports a full disk as an obscure RuntimeError.
    buffer = io.BytesIO()
    try:
        torch.save(versions | on_cpu(content), buffer)
    except MemoryError as error:
        raise CheckpointError("cannot write the file (out of memory)", path=path, fix="free some memory") from error
    write_bytes(path, buffer.getbuffer())


def on_cpu(value: Any) -> Any:
    """Move the tensors in nested dicts to the CPU, so that their file opens on a machine without the device."""
    if isinstance(value, torch.Tensor):
        return value.cpu().contiguous()
    if isinstance(value, dict):
        moved = copy.copy(value)  # keeps a state dict's module versions
        moved.update({key: on_cpu(item) for key, item in value.items()})
        return moved
    return value


def read_checkpoint(path: Path, needs_weights: bool = True) -> dict[str, Any]:
    """Load a checkpoint onto the CPU, running no code from it.

    Args:
        path: A file of pcdet or OpenPCDet, or of MSMDFusion's authors.
        needs_weights: Whether it must have a `model_state`.

    Returns:
        What was saved. `model_state` maps names to tensors.

    Raises:
        DamagedCheckpointError: If the file cannot be parsed, or a checksum is wrong.
        CheckpointError: If it is missing, could run code, has no weights, or is from a later pcdet.
    """
    if not path.is_file():
        raise CheckpointError("no such checkpoint file", path=path, fix="give a .pth file from a run's ckpt folder")
    content = load_tensors(path)
    if isinstance(content, dict) and is_released_msmdfusion(content.get("state_dict")):
        content = {"model_state": convert_msmdfusion(content["state_dict"])}

    if not _has_sound_weights(content, needs_weights):
        fix = "give a checkpoint of pcdet or OpenPCDet, or save yours as {'model_state': model.state_dict()}"
        raise CheckpointError("the file has no `model_state` of tensors", path=path, fix=fix)

    version = content.get("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        problem = f"the checkpoint has format {version}, and this pcdet reads up to {FORMAT_VERSION}"
        raise CheckpointError(problem, path=path, fix="upgrade pcdet")
    return content


def load_tensors(path: Path) -> Any:
    """`torch.load` onto the CPU, for any project's file. It runs no code, and fails with a `CheckpointError`."""
    try:
        with torch.serialization.safe_globals(_NUMPY_SCALARS), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols, for files that then fail anyway
            content = torch.load(path, map_location="cpu", weights_only=True)
        if isinstance(content, dict) and "format_version" in content:
            _verify_checksums(path)
    except MemoryError:  # the file may be sound
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        raise _load_error(error, path) from error
    return content


def _load_error(error: Exception, path: Path) -> CheckpointError:
    """Tell a file that torch refuses to run from one that is damaged."""
    refused = re.search(r"GLOBAL (\S+)", str(error))
    if refused:
        problem = f"the checkpoint names {refused[1]}, and loading that could run code"
        fix = "if you trust it, load it yourself and save {'model_state': weights} to a new file"
        return CheckpointError(problem, path=path, fix=fix)
    problem = "the file is damaged, cut off, or not a checkpoint"
    return DamagedCheckpointError(problem, path=path, fix="copy it again, or use another one")


def _verify_checksums(path: Path) -> None:
    """torch writes them, but would load a flipped bit without a word."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        damaged_member = archive.testzip()
    if damaged_member:
        raise zipfile.BadZipFile(f"wrong checksum for {damaged_member}")


def _has_sound_weights(content: object, needs_weights: bool) -> bool:
    if not isinstance(content, dict):
        return False
    if "model_state" not in content:
        return not needs_weights
    weights = content["model_state"]
    return isinstance(weights, dict) and all(isinstance(value, torch.Tensor) for value in weights.values())
