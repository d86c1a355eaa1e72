"""Loads a checkpoint's weights into a model."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from pcdet.console import log
from pcdet.errors import CheckpointError, first_few
from pcdet.io.checkpoints import read_checkpoint
from pcdet.sparse import SparseConvolution

# Counters that change no result. Old checkpoints lack some.
_COUNTERS = ("global_step", "num_batches_tracked")
# Where each layout keeps the output channels: first (ours), last (spconv 1), or next to last (early spconv 2).
_OUTPUT_AXES = (0, -1, -2)


def load_weights(model: nn.Module, path: str | Path, *, partial: bool = False) -> None:
    """Load a checkpoint of pcdet or OpenPCDet. It must match the model exactly, unless `partial`.

    With `partial`, whatever matches in name and shape is loaded, and the log says what was left.
    """
    apply_weights(model, read_checkpoint(Path(path))["model_state"], Path(path), partial=partial)


def apply_weights(model: nn.Module, stored: Mapping[str, Tensor], path: Path, *, partial: bool = False) -> None:
    wanted = model.state_dict()
    stored = _in_our_layout(model, stored)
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
    model.load_state_dict(wanted | fitting)
    if partial:
        log.info(f"Loaded {len(fitting)} of {len(wanted)} tensors from {path}{'. Left:' if report else ''}{report}")


def _in_our_layout(model: nn.Module, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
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
