"""ONNX for the few operators of a traced graph that torch's exporter lacks, or makes slow. It needs `onnxscript`."""

# A script is compiled to ONNX, where operators mean other things than their annotations say.
# mypy: disable-error-code="arg-type, assignment, operator, return-value, type-var"

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import BOOL, FLOAT, INT64, script
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import core

from pcdet.export import operators  # noqa: F401  (it declares `survivors`)

OPSET = 18

_LARGEST_INT64 = 2**63 - 1


@script()
def _survivors(is_box: BOOL, better: INT64, worse: INT64) -> BOOL:
    candidates = op.Cast(is_box, to=FLOAT.dtype)
    survives = op.Identity(candidates)
    has_changed = op.Cast(1, to=BOOL.dtype)
    while has_changed:
        blows = op.ScatterElements(candidates * 0.0, worse, op.Gather(survives, better), reduction="add")
        settled = op.Where(blows > 0.0, 0.0, candidates)
        has_changed = op.ReduceSum(op.Abs(settled - survives), keepdims=0) > 0.0
        survives = op.Identity(settled)
    return survives > 0.0


def _stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """TopK gives equal values in the order of their positions."""
    axis = dim % len(values.shape)
    return op.TopK(values, op.Shape(values, start=axis, end=axis + 1), axis=axis, largest=descending, sorted=True)


def _index(values: Any, indices: Sequence[Any]) -> Any:
    """Picking rows is a plain Gather."""
    if len(indices) == 1 and indices[0].dtype != BOOL.dtype:
        return op.Gather(values, indices[0], axis=0)
    return core.aten_index(values, indices)


def _at_most(size: Any, bound: Any) -> Any:
    """The tracer's upper bound on a size that depends on the data may not fit in 64 bits."""
    if isinstance(bound, int):
        bound = min(bound, _LARGEST_INT64)
    return op.LessOrEqual(size, bound)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.pcdet_export.survivors.default: _survivors,
    torch.ops.aten.sort.stable: _stable_sort,
    torch.ops.aten.index.Tensor: _index,
    operator.le: _at_most,
}
