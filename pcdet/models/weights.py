"""Loads a checkpoint's weights into a model, and their moments into its optimiser.

Each version of spconv stores a sparse convolution's weight with its axes in another order. Whichever a file has is
converted to ours, `[out, *kernel, in]`, so that OpenPCDet's checkpoints load as they are.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pcdet.console import log
from pcdet.errors import CheckpointError, first_few
from pcdet.io.checkpoints import read_checkpoint
from pcdet.sparse import SparseConvolution

Weights = Mapping[str, Tensor]
_States = dict[int, Any]  # an optimiser's state for each parameter, by its position among all groups

# Counters that change no result. Old checkpoints lack some.
_COUNTERS = ("global_step", "num_batches_tracked")
# Where each layout keeps the output channels: first (ours), last (spconv 1), or next to last (early spconv 2).
_OUTPUT_AXES = (0, -1, -2)
_RESUME_FIX = "keep its OPTIMIZER; or, in a new --output_dir and without --ckpt, start from it with --pretrained_model"


def load_weights(model: nn.Module, path: str | Path, *, partial: bool = False) -> None:
    """Load the weights of a checkpoint of pcdet or OpenPCDet into a model.

    Args:
        model: The model, which is changed in place.
        path: The checkpoint file.
        partial: Whether to load whatever matches in name and shape, and log what was left. Otherwise the file must
            match the model exactly.

    Raises:
        CheckpointError: If the file cannot be read, or does not match. With `partial`, if no weight matches.
    """
    path = Path(path)
    stored = read_checkpoint(path)["model_state"]
    summary, _ = apply_weights(model, stored, path, partial=partial)
    if partial:
        log.info(summary)


def apply_weights(
    model: nn.Module, stored: Weights, path: Path, *, partial: bool = False, over: Weights | None = None
) -> tuple[str, bool]:
    """Load weights that have been read already into a model.

    Args:
        model: The model, which is changed in place.
        stored: A checkpoint's `model_state`.
        path: The file that it came from, for messages.
        partial: As for `load_weights`.
        over: Weights from `read_overlay`, which take the place of the stored ones with the same names.

    Returns:
        A summary for the log, and whether any tensor of the file or the model was left.

    Raises:
        CheckpointError: If the weights do not match. With `partial`, if none does.
    """
    weights = _in_our_layout(model, stored)
    if over:
        weights.update(over)
    fitting, report = _fitting_weights(model, weights, path, partial=partial)
    model.load_state_dict({**model.state_dict(), **fitting})
    return _summary(model, fitting, report, path), bool(report)


def fits_exactly(model: nn.Module, stored: Weights) -> bool:
    """Whether a checkpoint's `model_state` has the model's keys and shapes, and no others."""
    wanted = {key: value.shape for key, value in model.state_dict().items() if not _is_counter(key)}
    return wanted == {key: value.shape for key, value in _in_our_layout(model, stored).items() if not _is_counter(key)}


def read_overlay(model: nn.Module, path: Path) -> Weights:
    """Read those weights of a file that fit the model, to lay them over another checkpoint's. The log names the rest.

    Args:
        model: The model, which is not changed.
        path: The checkpoint file.

    Returns:
        The weights in our layout, for the `over` of `apply_weights`.

    Raises:
        CheckpointError: If the file cannot be read, or no weight matches.
    """
    weights = _in_our_layout(model, read_checkpoint(path)["model_state"])
    fitting, report = _fitting_weights(model, weights, path, partial=True)
    log.info(_summary(model, fitting, report, path))
    return fitting


def load_optimizer_state(model: nn.Module, optimizer: Optimizer, checkpoint: Mapping[str, Any], path: Path) -> None:
    """Give an optimiser the moments of a checkpoint. It keeps its settings, such as the learning rate.

    Args:
        model: The model whose parameters it optimises.
        optimizer: The optimiser, which is changed in place.
        checkpoint: The content of the checkpoint file.
        path: That file. If it has no optimiser state, `<its stem>_optim` beside it is tried.

    Raises:
        CheckpointError: If there is no optimiser state, or it is that of another kind of optimiser.
    """
    stored = _stored_optimizer_state(checkpoint, path)
    fresh = optimizer.state_dict()
    stored_sizes = _group_sizes(stored)
    our_sizes = _group_sizes(fresh)
    if stored_sizes not in (our_sizes, our_sizes[:2]):  # OpenPCDet has no third group
        raise _another_kind_of_optimizer(path)

    states = _moments_in_our_layout(_states_by_position(stored), model, optimizer)
    for position, fresh_state in fresh["state"].items():
        if position in states and _shapes(states[position]) != _shapes(fresh_state):
            raise _another_kind_of_optimizer(path)
    optimizer.load_state_dict({"state": fresh["state"] | states, "param_groups": fresh["param_groups"]})
    _match_strides(optimizer)


def _match_strides(optimizer: torch.optim.Optimizer) -> None:
    """A fused optimiser pairs a weight with its moments by their places in memory, which channels-last changes."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _fitting_weights(model: nn.Module, stored: Weights, path: Path, *, partial: bool) -> tuple[Weights, str]:
    """The stored weights that match the model in name and shape, and a report on the others, empty if none."""
    wanted = model.state_dict()
    fitting = {key: value for key, value in stored.items() if key in wanted and value.shape == wanted[key].shape}
    report = _mismatch_report(wanted, stored, fitting)
    nothing_fits = all(_is_counter(key) for key in fitting)
    if nothing_fits or (report and not partial):
        fix = "use the config that it was trained with; to fine-tune from it, train with --pretrained_model"
        raise CheckpointError(f"the weights do not fit the model. Tensors:{report}", path=path, fix=fix)
    return fitting, report


def _mismatch_report(wanted: Weights, stored: Weights, fitting: Weights) -> str:
    """An indented line for each kind of mismatch that occurs, each after a line break."""
    missing = [key for key in wanted if key not in stored and not _is_counter(key)]
    unknown = [key for key in stored if key not in wanted and not _is_counter(key)]
    misshapen = []
    for key in stored:
        if key in wanted and key not in fitting:
            misshapen.append(f"{key} ({list(stored[key].shape)} in the file, {list(wanted[key].shape)} in the model)")

    faults = {"missing from the file": missing, "of another shape": misshapen, "unknown to the model": unknown}
    report = ""
    for fault, keys in faults.items():
        if keys:
            report += f"\n    {len(keys)} {fault}: {first_few(keys, 2)}"
    return report


def _is_counter(key: str) -> bool:
    return key.endswith(_COUNTERS)


def _summary(model: nn.Module, fitting: Weights, report: str, path: Path) -> str:
    summary = f"Loaded {len(fitting)} of {len(model.state_dict())} tensors from {path}"
    if report:
        summary += f". Left:{report}"
    return summary


def _in_our_layout(model: nn.Module, stored: Weights) -> dict[str, Tensor]:
    """All stored tensors, with the weights of sparse convolutions as `[out, *kernel, in]`."""
    layers = {}
    for name, layer in model.named_modules():
        key = f"{name}.weight".lstrip(".")  # the model itself has an empty name
        if isinstance(layer, SparseConvolution) and key in stored and stored[key].ndim == layer.weight.ndim:
            layers[key] = layer

    output_axis = _stored_output_axis(layers, stored)
    converted = dict(stored)
    for key, layer in layers.items():
        moved = stored[key].movedim(output_axis, 0)
        if layer._is_pointwise:  # every spconv reads this weight's memory as [in, out], whatever shape it is stored in
            converted[key] = stored[key].reshape(moved.shape)
        else:
            converted[key] = moved
    return converted


def _stored_output_axis(layers: Mapping[str, SparseConvolution], stored: Weights) -> int:
    """The file's axis of output channels: the one with which most layers fit, or the first of several.

    It is decided once for the file, because a square layer alone would fit two layouts.
    """

    def layers_that_fit(axis: int) -> int:
        return sum(stored[key].movedim(axis, 0).shape == layer.weight.shape for key, layer in layers.items())

    return max(_OUTPUT_AXES, key=layers_that_fit)


def _stored_optimizer_state(checkpoint: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """The optimiser's `state_dict`, from the checkpoint or from the separate file in which OpenPCDet may keep it."""
    stored = checkpoint.get("optimizer_state")
    if stored is None:
        beside = path.with_name(f"{path.stem}_optim{path.suffix}")
        if beside.is_file():
            stored = read_checkpoint(beside, needs_weights=False).get("optimizer_state")
    if not isinstance(stored, dict) or "state" not in stored or "param_groups" not in stored:
        raise CheckpointError("cannot resume: the file has no optimiser state", path=path, fix=_RESUME_FIX)
    return stored


def _another_kind_of_optimizer(path: Path) -> CheckpointError:
    return CheckpointError("cannot resume: the optimiser state is of another kind", path=path, fix=_RESUME_FIX)


def _group_sizes(state_dict: Mapping[str, Any]) -> list[int]:
    """The number of parameters in each of an optimiser's groups."""
    return [len(group["params"]) for group in state_dict["param_groups"]]


def _states_by_position(state_dict: Mapping[str, Any]) -> _States:
    """A file may number its parameters in any way, but their order is the optimiser's."""
    numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
    states = {}
    for position, number in enumerate(numbers):
        if number in state_dict["state"]:
            states[position] = state_dict["state"][number]
    return states


def _moments_in_our_layout(states: _States, model: nn.Module, optimizer: Optimizer) -> _States:
    """A sparse weight's moments are stored in that weight's layout, so each kind is converted like a set of weights."""
    name_of = {parameter: name for name, parameter in model.named_parameters()}
    names = [name_of[parameter] for group in optimizer.param_groups for parameter in group["params"]]
    kinds = {kind for state in states.values() for kind in state}  # such as Adam's exp_avg and exp_avg_sq

    converted = {position: dict(state) for position, state in states.items()}
    for kind in kinds:
        positions = [position for position, state in states.items() if isinstance(state.get(kind), Tensor)]
        moments = _in_our_layout(model, {names[position]: states[position][kind] for position in positions})
        for position in positions:
            converted[position][kind] = moments[names[position]].contiguous()
    return converted


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    """The shape of each entry in one parameter's state. A plain number is like a scalar tensor."""
    return {name: getattr(value, "shape", ()) for name, value in state.items()}
