"""Modules that branch a sparse network and join it again. The names are spconv's, which has them from Lua's Torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pcdet.sparse.base import SparseModule
from pcdet.sparse.functional import sparse_add
from pcdet.sparse.tensor import SparseConvTensor


class ConcatTable(SparseModule):
    """Gives one input to each of its modules, and returns the list of their outputs."""

    def add(self, module: nn.Module) -> "ConcatTable":
        """Append a branch.

        Args:
            module: It is named by its position.

        Returns:
            This table, so that calls can be chained.
        """
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        """Run each branch."""
        return [module(input) for module in self._modules.values() if module is not None]


class AddTable(SparseModule):
    """Adds a list of sparse tensors that have the same coordinates in the same order, and refuses any others."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        """Features `[rows, C]` each -> `[rows, C]`."""
        first, *others = input
        return sum(others, start=first)


class JoinTable(SparseModule):
    """Like `AddTable`, but puts the channels side by side."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        """Features `[rows, any channels]` each -> `[rows, all channels]`."""
        first, *others = input
        for other in others:
            first._check_same_rows(other)
        return first.replace_feature(torch.cat([x.features for x in input], dim=1))


class AddTableMisaligned(SparseModule):
    """Adds a list of sparse tensors whose active sites may differ, as `union` does."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        """Features `[any rows, C]` each -> `[sites, C]`."""
        return sparse_add(*input)
