"""Makes BatchNorm accept the features of a sparse tensor with one row.

One row has no variance, and torch raises. Models hand `x.features` straight to `nn.BatchNorm1d`, so the
features themselves have to ask for the running statistics.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def safe_for_batch_norm(features: Tensor) -> Tensor:
    """`features: [rows, C]` as they are, but a single row is marked, so that a BatchNorm uses its running statistics.

    A tensor of another subclass is left alone, because the mark would replace that class.
    """
    if torch.compiler.is_exporting():
        torch._check(features.shape[0] > 0)  # BatchNorm asks, and a tracer cannot tell
        return features
    is_plain = type(features) in (Tensor, nn.Parameter)
    if is_plain and len(features) == 1:
        return features.as_subclass(_SingleRow)
    return features


class _SingleRow(Tensor):
    """Like any tensor, except under batch_norm. Results are plain tensors."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm:
            func = _batch_norm_of_one_row
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _batch_norm_of_one_row(row: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any) -> Tensor:
    """Stands in for `functional.batch_norm`, and leaves the running `mean` and `variance` as they are."""
    if mean is None or variance is None:  # no running statistics: the row is its own mean
        twice = row.expand(2, -1)
        return functional.batch_norm(twice, None, None, **options)[:1]
    options["training"] = False
    # Copies, because a later call in training mode updates the buffers that backward needs.
    return functional.batch_norm(row, mean.clone(), variance.clone(), **options)
