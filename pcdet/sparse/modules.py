"""The container that mixes sparse layers with ordinary ones, and small modules to put into it."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pcdet.sparse.base import SparseModule
from pcdet.sparse.conv import SparseConvolution
from pcdet.sparse.folded_norm import can_fold, folded
from pcdet.sparse.fused_norm import can_fuse, is_ordinary_relu, norm_relu, suits_cpu_kernels
from pcdet.sparse.tensor import SparseConvTensor


class SparseSequential(SparseModule, nn.Sequential):
    """Runs sparse layers and ordinary ones in order.

    A `SparseModule` gets the sparse tensor. Any other module, such as `nn.BatchNorm1d` or `nn.ReLU`, gets its
    features, `[rows, C]`, and must return as many rows.

    Args:
        *modules: Modules, which are named by their position, or mappings from names to modules.
        **named: More modules by name, which run after those.
    """

    def __init__(self, *modules: nn.Module | Mapping[str, nn.Module], **named: nn.Module) -> None:
        super().__init__()
        for entry in (*modules, named):
            if isinstance(entry, nn.Module):
                self.add(entry)
            else:
                for name, module in entry.items():
                    self.add(module, name)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        """Append a module.

        Args:
            module: The module, which runs after those that are there.
            name: Its name in a checkpoint. Its position, if None.

        Raises:
            ValueError: If the name is taken.
        """
        if name is None:
            name = str(len(self))
        if name in self._modules:
            raise ValueError(f"a module named {name} exists already")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        """Run the modules.

        On the CPU, a plain BatchNorm and the ReLU after it run as one operator. In inference on a GPU, both are folded
        into the convolution before them.

        Args:
            input: A `SparseConvTensor`. Anything else is handed to the next module as it is.

        Returns:
            The last module's output: a `SparseConvTensor`, unless a module turned it into something else.
        """
        x = input
        remaining = deque(self)
        while remaining:
            module = remaining.popleft()
            if not isinstance(x, SparseConvTensor):
                x = module(x)
            elif remaining and can_fold(module, remaining[0], x):
                x = _run_folded(module, remaining, x)
            elif isinstance(module, SparseModule):
                x = module(x)
            elif remaining and can_fuse(module, remaining[0]) and suits_cpu_kernels(x.features):
                x = x.replace_feature(norm_relu(module, x.features))
                remaining.popleft()  # the ReLU has been applied
            else:
                x = x.replace_feature(module(x.features))
        return x


def _run_folded(conv: nn.Module, remaining: deque[nn.Module], x: SparseConvTensor) -> SparseConvTensor:
    """Runs `conv` with the BatchNorm that comes next, and a ReLU if one follows. Those are taken from `remaining`."""
    norm = remaining.popleft()
    has_relu = bool(remaining) and is_ordinary_relu(remaining[0])
    if has_relu:
        remaining.popleft()
    return folded(conv, norm, x, has_relu)


class ToDense(SparseModule):
    """Ends the sparse part of a network."""

    def forward(self, x: SparseConvTensor) -> Tensor:
        """`x.dense()`: `[batch, C, *axes]`."""
        return x.dense()


class Identity(SparseModule):
    """Returns its input, whatever that is. Like torch's, it ignores its `*args` and `**kwargs`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        """The input itself."""
        return input


SparseIdentity = Identity
RemoveGrid = Identity  # there is no buffer to free


class SparseBatchNorm(nn.BatchNorm1d, SparseModule):
    """torch's `BatchNorm1d`, which also takes a whole sparse tensor.

    Its arguments are torch's: `num_features`, `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`
    and, where torch has that, `bias`.
    """

    def forward(self, input: Any) -> Any:
        """Normalise the features, `[rows, C]`."""
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseReLU(nn.ReLU, SparseModule):
    """torch's `ReLU`, which also takes a whole sparse tensor."""

    def forward(self, input: Any) -> Any:
        """Rectify the features, `[rows, C]`."""
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


def is_spconv_module(module: nn.Module) -> bool:
    """Tell whether a container should hand a module the whole sparse tensor.

    Args:
        module: Any module.

    Returns:
        False if it should get only the features.
    """
    return isinstance(module, SparseModule)


def is_sparse_conv(module: nn.Module) -> bool:
    """Tell whether a module is a sparse convolution.

    Args:
        module: Any module.

    Returns:
        True for a regular, submanifold, transposed or inverse one.
    """
    return isinstance(module, SparseConvolution)
