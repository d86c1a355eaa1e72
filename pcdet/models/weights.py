"""Loads a checkpoint's weights into a model, and their moments into its optimiser."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pcdet.console import log
from pcdet.errors import CheckpointError, first_few
from pcdet.io.checkpoints import read_checkpoint
from pcdet.sparse import SparseConvolution

Weights = Mapping[str, Tensor]
# Counters that change no result. Old checkpoints lack some.
_COUNTERS = ("global_step", "num_batches_tracked")
# Where each layout keeps the output channels: first (ours), last (spconv 1), or next to last (early spconv 2).
_OUTPUT_AXES = (0, -1, -2)


def load_weights(model: nn.Module, path: str | Path, *, partial: bool = False) -> None:
    """Load a checkpoint of pcdet or OpenPCDet. It must match the model exactly, unless `partial`.

    With `partial`, whatever matches in name and shape is loaded, and the log says what was left.
    """
    summary, _ = apply_weights(model, read_checkpoint(Path(path))["model_state"], Path(path), partial=partial)
    if partial:
        log.info(summary)


def apply_weights(
    model: nn.Module, stored: Weights, path: Path, *, partial: bool = False, over: Weights | None = None
) -> tuple[str, bool]:
    """`over` takes the place of stored weights. Returns a summary, and whether anything was left."""
    fitting, report = _fitting_weights(model, {**_in_our_layout(model, stored), **(over or {})}, path, partial=partial)
    model.load_state_dict({**model.state_dict(), **fitting})
    return _summary(model, fitting, report, path), bool(report)


def read_overlay(model: nn.Module, path: Path) -> Weights:
    """The weights of a file that fit the model. The log says what was left."""
    fitting, report = _fitting_weights(
        model, _in_our_layout(model, read_checkpoint(path)["model_state"]), path, partial=True
    )
    log.info(_summary(model, fitting, report, path))
    return fitting


def _summary(model: nn.Module, fitting: Weights, report: str, path: Path) -> str:
    return f"Loaded {len(fitting)} of {len(model.state_dict())} tensors from {path}{'. Left:' * bool(report)}{report}"


def _fitting_weights(model: nn.Module, stored: Weights, path: Path, *, partial: bool) -> tuple[Weights, str]:
    wanted = model.state_dict()
    fitting = {key: value for key, value in stored.items() if key in wanted and value.shape == wanted[key].shape}
    faults = {
        "missing from the file": [key for key in wanted if key not in stored and not key.endswith(_COUNTERS)],
        "of another shape": [
            f"{key} ({list(stored[key].shape)} in the file, {list(wanted[key].shape)} in the model)"
            for key in stored
            if key in wanted and key not in fitting
        ],
        "unknown to the model": [key for key in stored if key not in wanted and not key.endswith(_COUNTERS)],
    }
    report = "".join(f"\n    {len(keys)} {fault}: {first_few(keys, 2)}" for fault, keys in faults.items() if keys)
    if (report and not partial) or all(key.endswith(_COUNTERS) for key in fitting):
        fix = "use the config that it was trained with; to fine-tune from it, train with --pretrained_model"
        raise CheckpointError(f"the weights do not fit the model. Tensors:{report}", path=path, fix=fix)
    return fitting, report


def load_optimizer_state(model: nn.Module, optimizer: Optimizer, checkpoint: Mapping[str, Any], path: Path) -> None:
    """The optimiser takes its moments from the checkpoint, and keeps its settings."""
    stored, fresh = checkpoint.get("optimizer_state"), optimizer.state_dict()
    if stored is None and (beside := path.with_name(f"{path.stem}_optim{path.suffix}")).is_file():
        stored = read_checkpoint(beside, needs_weights=False).get("optimizer_state")
    fix = "keep its OPTIMIZER; or, in a new --output_dir and without --ckpt, start from it with --pretrained_model"
    if not isinstance(stored, dict) or not {"state", "param_groups"} <= stored.keys():
        raise CheckpointError("cannot resume: the file has no optimiser state", path=path, fix=fix)
    order = [number for group in stored["param_groups"] for number in group["params"]]
    states = {position: stored["state"][number] for position, number in enumerate(order) if number in stored["state"]}
    theirs, ours = ([len(group["params"]) for group in side["param_groups"]] for side in (stored, fresh))
    fits = theirs in (ours, ours[:2])  # OpenPCDet has no third group
    states = _moments_in_our_layout(states, model, optimizer) if fits else {}
    if not fits or any(_shapes(states[i]) != _shapes(own) for i, own in fresh["state"].items() if i in states):
        raise CheckpointError("cannot resume: the optimiser state is of another kind", path=path, fix=fix)
    optimizer.load_state_dict({"state": fresh["state"] | states, "param_groups": fresh["param_groups"]})


def _moments_in_our_layout(states: dict[int, Any], model: nn.Module, optimizer: Optimizer) -> dict[int, Any]:
    """A sparse weight's moments are stored in that weight's layout."""
    name_of = {parameter: name for name, parameter in model.named_parameters()}
    names = [name_of[parameter] for group in optimizer.param_groups for parameter in group["params"]]
    converted = {position: dict(state) for position, state in states.items()}
    for key in {key for state in states.values() for key in state}:
        own = {position: state[key] for position, state in states.items() if isinstance(state.get(key), Tensor)}
        moved = _in_our_layout(model, {names[position]: value for position, value in own.items()})
        for position in own:
            converted[position][key] = moved[names[position]].contiguous()
    return converted


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", ()) for name, value in state.items()}


def _in_our_layout(model: nn.Module, stored: Weights) -> dict[str, Tensor]:
    """The layout is decided once for the file, because a square layer alone would fit two of them."""
    shapes = {
        f"{name}.weight".lstrip("."): layer.weight.shape
        for name, layer in model.named_modules()
        if isinstance(layer, SparseConvolution)
    }
    weights = {key: stored[key] for key, shape in shapes.items() if key in stored and stored[key].ndim == len(shape)}
    axis = max(_OUTPUT_AXES, key=lambda a: sum(w.movedim(a, 0).shape == shapes[key] for key, w in weights.items()))
    converted = {}
    for key, weight in weights.items():
        moved = weight.movedim(axis, 0)
        # Every spconv reads a pointwise weight's memory as [in, out], whatever shape it is stored in.
        layer = model.get_submodule(key.rpartition(".")[0])
        converted[key] = weight.reshape(moved.shape) if layer._pointwise else moved
    return {**stored, **converted}
