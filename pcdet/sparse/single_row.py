"""Makes BatchNorm accept the features of a sparse tensor with one row.

One row has no variance, and torch raises. Models hand `x.features` straight to `nn.BatchNorm1d`, so the
features themselves have to ask for the running statistics.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class _SingleRow(Tensor):
    """Like any tensor, except under batch_norm. Results are plain tensors."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return (_normalise if func is functional.batch_norm else func)(*args, **(kwargs or {}))


def _normalise(row: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any) -> Tensor:
    if mean is None or variance is None:  # no running statistics: the row is its own mean
        return functional.batch_norm(row.expand(2, -1), None, None, **options)[:1]
    # Copies, because a later call in training mode updates the buffers that backward needs.
    return functional.batch_norm(row, mean.clone(), variance.clone(), **{**options, "training": False})


def safe_for_batch_norm(features: Tensor) -> Tensor:
    plain = type(features) in (Tensor, torch.nn.Parameter)
    return features.as_subclass(_SingleRow) if plain and len(features) == 1 else features
