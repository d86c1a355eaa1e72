"""Activation checkpointing: a stage's activations are dropped in forward, and computed again in backward.

It trades time for memory, and changes no bit of the result. A *stage* is an `nn.Sequential` or a `SparseModule` with
layers inside, or any module whose `is_stage` is true. For the length of one forward pass, each stage's parent holds a
`Recomputed` stand-in in its place.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pcdet.sparse import SparseConvTensor, SparseModule


@contextmanager
def recomputing(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Wrap a forward pass in this, and the model's outermost stages keep only their inputs for backward.

    Backward then runs their BatchNorms again, and the caller must undo what that does to the statistics.
    """
    stages = list(_outermost_stages(model))
    try:
        for stage in stages:
            stage.parent._modules[stage.name] = Recomputed.standing_in_for(stage.module, device)
        yield
    finally:
        for stage in stages:
            stage.parent._modules[stage.name] = stage.module


class Recomputed(nn.Module):
    """Stands in for a stage, and runs it under torch's `checkpoint`.

    A wrapper around the stage would not do: models index their stages, read their attributes, and choose by
    `isinstance` what to hand them. So a stand-in is of a subclass of its stage's class, and shares all of that stage's
    state. It has the same layers, hooks and checkpoint keys, and it equals the stage as a key in a dict.
    """

    recompute_device: ClassVar[torch.device]

    @staticmethod
    def standing_in_for(stage: nn.Module, device: torch.device) -> "Recomputed":
        """A stand-in for a stage on `device`. The stage itself is not changed."""
        stage_class: type = type(stage)
        stand_in = object.__new__(_recomputed_subclass(stage_class, device))
        stand_in.__dict__ = stage.__dict__
        stand_in.stage_hash = hash(stage)
        return stand_in

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        """The stage's own `forward`. Its inner stages are recomputed in turn, so one block at most has activations."""
        stage_forward = super().forward
        inputs = [_Input.of(argument) for argument in arguments]
        rests = [item.rest for item in inputs]

        def run_stage(_marker: Tensor, *features: Tensor | None) -> Any:
            whole = [_Input(rows, rest).whole() for rows, rest in zip(features, rests, strict=True)]
            with recomputing(self, self.recompute_device):
                return stage_forward(*whole, **keywords)

        marker = torch.empty(0, device=self.recompute_device)  # tells torch whose generator to replay
        return checkpoint(run_stage, marker, *[item.features for item in inputs], use_reentrant=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, nn.Module) and vars(other) is vars(self)

    def __hash__(self) -> int:
        # A slice of a sequence is of the sequence's class, and stands in for nothing.
        return getattr(self, "stage_hash", id(self))


@functools.cache
def _recomputed_subclass(stage_class: type, device: torch.device) -> type[Any]:
    # The hash is in a slot, because the attributes' dict is the stage's.
    namespace = {"__slots__": ("stage_hash",), "recompute_device": device}
    return type(f"Recomputed{stage_class.__name__}", (Recomputed, stage_class), namespace)


class _Input(NamedTuple):
    """One argument of a stage. torch can drop only the tensors that it is given, so a sparse one comes in two parts.

    Attributes:
        features: `[rows, C]` of a sparse tensor, or None for any other argument.
        rest: the sparse tensor without channels, or the other argument as it is.
    """

    features: Tensor | None
    rest: Any

    @classmethod
    def of(cls, argument: Any) -> "_Input":
        if not isinstance(argument, SparseConvTensor):
            return cls(None, argument)
        features = argument.features
        no_channels = features.new_empty(len(features), 0)
        return cls(features, argument.replace_feature(no_channels))

    def whole(self) -> Any:
        if self.features is None:
            return self.rest
        return self.rest.replace_feature(self.features)


class _Stage(NamedTuple):
    """A stage, and where the model holds it."""

    parent: nn.Module
    name: str
    module: nn.Module


def _outermost_stages(parent: nn.Module) -> Iterator[_Stage]:
    # Not `named_children`, which gives a layer that is used twice only once.
    for name, child in parent._modules.items():
        if child is None or isinstance(child, Recomputed):
            continue
        has_layers = next(child.children(), None) is not None
        if (has_layers and isinstance(child, nn.Sequential | SparseModule)) or getattr(
            child, "is_stage", False
        ) is True:
            yield _Stage(parent, name, child)
        else:
            yield from _outermost_stages(child)
