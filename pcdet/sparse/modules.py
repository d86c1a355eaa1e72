"""Containers that mix sparse layers with ordinary ones."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from pcdet.sparse.tensor import SparseConvTensor


class SparseModule(nn.Module):
    """Marks a module that takes a `SparseConvTensor`, not only its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class SparseSequential(SparseModule, nn.Sequential):
    """Runs modules in order. One that is not a `SparseModule` sees the features, `[rows, C]`."""

    def __init__(self, *modules: nn.Module | Mapping[str, nn.Module], **named: nn.Module) -> None:
        super().__init__()
        for entry in (*modules, named):
            children = {None: entry} if isinstance(entry, nn.Module) else entry
            for name, module in children.items():
                self.add(module, name)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise ValueError(f"a module named {name} exists already")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        for module in self:
            if isinstance(input, SparseConvTensor) and not isinstance(module, SparseModule):
                input = input.replace_feature(module(input.features))
            else:
                input = module(input)
        return input
