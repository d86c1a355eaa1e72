"""Puts a checkpoint's state back, and says what has changed since it was saved."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from pcdet.console import log
from pcdet.errors import CheckpointError
from pcdet.models.weights import apply_weights, load_optimizer_state
from pcdet.training.checkpoint_folder import Saved

_ABSENT = "(not set)"


def restore(saved: Saved, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    try:
        apply_weights(model, saved.content["model_state"], saved.path)
    except CheckpointError as error:
        fix = "use the config that it was trained with, or start afresh with another --extra_tag or --output_dir"
        raise CheckpointError(f"cannot resume: {error.problem}", path=saved.path, fix=fix) from error
    load_optimizer_state(model, optimizer, saved.content, saved.path)


def report_changes(saved: Saved, now: Mapping[str, Any]) -> None:
    """`now` has the same `config` and `run` entries as a checkpoint."""
    changes = [
        line
        for key in ("config", "run")
        if key in saved.content
        for line in _differences(saved.content[key], now[key], "")
    ]
    if changes:
        listed = "".join(f"\n    {line}" for line in changes)
        redrawn = any(
            line.startswith(("OPTIMIZATION.NUM_EPOCHS", "OPTIMIZATION.BATCH", "ranks", "frames")) for line in changes
        )
        note = "\n  The learning-rate schedule is redrawn for the new number of steps." if redrawn else ""
        log.warning(f"The config or the run has changed since {saved.path.name} was saved:{listed}{note}")


def _differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if (
        isinstance(old, list)
        and isinstance(new, list)
        and len(old) == len(new)
        and any(isinstance(v, dict) for v in new)
    ):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield f"{path}: {old} -> {new}"
