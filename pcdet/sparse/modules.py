"""Containers that mix sparse layers with ordinary ones."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from torch import nn

from pcdet.sparse.fused_norm import can_fuse, norm_relu, suits_cpu_kernels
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
        modules = deque(self)
        while modules:
            module = modules.popleft()
            if not isinstance(input, SparseConvTensor) or isinstance(module, SparseModule):
                input = module(input)
            elif modules and can_fuse(module, modules[0]) and suits_cpu_kernels(input.features):
                input = input.replace_feature(norm_relu(module, input.features))
                modules.popleft()
            else:
                input = input.replace_feature(module(input.features))
        return input
