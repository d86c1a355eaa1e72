"""Puts a checkpoint's state back, and says what has changed since it was saved."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from pcdet.console import log
from pcdet.errors import CheckpointError
from pcdet.models.weights import apply_weights
from pcdet.training.checkpoint_folder import Saved

_ABSENT = "(not set)"


def restore(saved: Saved, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """The optimiser takes its moments from the file, and its settings from today's config."""
    try:
        apply_weights(model, saved.content["model_state"], saved.path)
    except CheckpointError as error:
        fix = "use the config that it was trained with, or start afresh with another --extra_tag or --output_dir"
        raise CheckpointError(f"cannot resume: {error.problem}", path=saved.path, fix=fix) from error
    stored, fresh = saved.content.get("optimizer_state"), optimizer.state_dict()
    fix = "keep the OPTIMIZER that it was trained with, or load the weights alone with --pretrained_model"
    if not isinstance(stored, dict) or not {"state", "param_groups"} <= stored.keys():
        raise CheckpointError("cannot resume: the file has no optimiser state", path=saved.path, fix=fix)
    order = [number for group in stored["param_groups"] for number in group["params"]]
    states = {position: stored["state"][number] for position, number in enumerate(order) if number in stored["state"]}
    layouts = [[len(group["params"]) for group in side["param_groups"]] for side in (stored, fresh)]
    if layouts[0] != layouts[1] or any(
        _shapes(states[i]) != _shapes(own) for i, own in fresh["state"].items() if i in states
    ):
        raise CheckpointError("cannot resume: the optimiser state is of another kind", path=saved.path, fix=fix)
    optimizer.load_state_dict({"state": fresh["state"] | states, "param_groups": fresh["param_groups"]})


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", ()) for name, value in state.items()}


def report_changes(saved: Saved, now: Mapping[str, Any]) -> None:
    """`now` has the same `config` and `run` entries as a checkpoint."""
    changes = [line for key in now if key in saved.content for line in _differences(saved.content[key], now[key], "")]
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
