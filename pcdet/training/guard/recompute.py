"""Trades time for memory: a stage's activations are dropped in forward, and computed again in backward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pcdet.sparse import SparseConvTensor, SparseModule


@contextmanager
def recomputing(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Wrap a forward pass in this. Backward then updates BatchNorm's statistics again, which the caller must undo."""
    stages = {stage: vars(stage).get("forward") for stage in _stages(model)}
    try:
        for stage in stages:
            vars(stage)["forward"] = partial(_checkpointed, stage, stage.forward, device)
        yield
    finally:
        for stage, own_forward in stages.items():
            vars(stage).pop("forward", None)
            if own_forward is not None:
                vars(stage)["forward"] = own_forward


def _checkpointed(
    stage: nn.Module, forward: Callable[..., Any], device: torch.device, *arguments: Any, **keywords: Any
) -> Any:
    """The stage's own stages are recomputed in turn, so that only one block ever has all its activations."""
    # Torch can drop only the tensors that it is given, so a sparse one leaves its features outside.
    features = [own.features if isinstance(own, SparseConvTensor) else None for own in arguments]
    rest = [
        own if rows is None else own.replace_feature(rows.new_empty(len(rows), 0))
        for own, rows in zip(arguments, features, strict=True)
    ]

    def call(_: Tensor, *values: Any) -> Any:
        whole = (own if rows is None else own.replace_feature(rows) for own, rows in zip(rest, values, strict=True))
        with recomputing(stage, device):
            return forward(*whole, **keywords)

    marker = torch.empty(0, device=device)  # tells torch whose generator to replay
    return checkpoint(call, marker, *features, use_reentrant=False)


def _stages(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost sequences and sparse blocks."""
    for child in module.children():
        if isinstance(child, nn.Sequential | SparseModule) and any(True for _ in child.children()):
            yield child
        else:
            yield from _stages(child)
