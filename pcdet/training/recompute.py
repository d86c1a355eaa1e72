"""Trades time for memory: a stage's activations are dropped in forward, and computed again in backward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pcdet.sparse import SparseModule


@contextmanager
def recomputing(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Wrap a forward pass in this. Backward then updates BatchNorm's statistics again, which the caller must undo."""
    stages = {stage: vars(stage).get("forward") for stage in _stages(model)}
    marker = torch.empty(0, device=device)  # tells torch whose generator to replay; a sparse tensor would not
    try:
        for stage in stages:
            vars(stage)["forward"] = partial(checkpoint, partial(_call, stage.forward), marker, use_reentrant=False)
        yield
    finally:
        for stage, own_forward in stages.items():
            vars(stage).pop("forward", None)
            if own_forward is not None:
                vars(stage)["forward"] = own_forward


def _call(forward: Callable[..., Any], _: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    return forward(*arguments, **keywords)


def _stages(module: nn.Module) -> Iterator[nn.Module]:
    """The sequences and sparse blocks. One inside another is run a third time, so only one block is ever whole."""
    for child in module.modules():
        if (
            child is not module
            and isinstance(child, nn.Sequential | SparseModule)
            and any(True for _ in child.children())
        ):
            yield child
