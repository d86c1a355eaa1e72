"""The small stacks of layers that each predict one part of a box's code."""

from collections.abc import Callable
from typing import ClassVar

from pydantic import PositiveInt, model_validator
from torch import nn

from pcdet.config import settings as config

PRIOR_LOGIT = -2.19  # a score of 0.1 before training
_CHANNELS = (2, 1, 3, 2, 2)


class Branch(config.LowerCaseSettings):
    out_channels: PositiveInt
    num_conv: PositiveInt = 2


class Branches(config.Settings):
    names: ClassVar[tuple[str, ...]] = ("center", "center_z", "dim", "rot", "vel")  # in the order of the code

    head_order: tuple[str, ...] | None = None  # by default all but vel
    head_dict: dict[str, Branch] | None = None  # by default two layers each

    @property
    def channels(self) -> dict[str, int]:
        return dict(zip(self.head_order or self.names[:4], _CHANNELS, strict=False))

    @property
    def box_columns(self) -> int:
        return 9 if "vel" in self.channels else 7

    @model_validator(mode="after")
    def _known_branches(self) -> "Branches":
        if self.head_order not in (None, self.names[:4], self.names):
            raise ValueError(f"HEAD_ORDER must be {', '.join(self.names[:4])}, and optionally vel")
        if self.head_dict and {name: branch.out_channels for name, branch in self.head_dict.items()} != self.channels:
            raise ValueError(f"HEAD_DICT must have these branches and out_channels: {self.channels}")
        return self

    def build(self, stack: Callable[[int, int], nn.Module]) -> nn.ModuleDict:
        """`stack(channels, layers)` makes one branch."""
        branches = self.head_dict or {name: Branch(out_channels=count) for name, count in self.channels.items()}
        return nn.ModuleDict({name: stack(own.out_channels, own.num_conv) for name, own in branches.items()})


def with_prior(scores: nn.Module) -> nn.Module:
    *_, last_bias = scores.parameters()
    nn.init.constant_(last_bias, PRIOR_LOGIT)
    return scores
