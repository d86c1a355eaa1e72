"""Convolution, BatchNorm and ReLU, as the backbones and heads use them.

The ReLU is not in place: that would keep no less for backward, and torch refuses it after a backward hook.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from pcdet import sparse

M = TypeVar("M", bound=nn.Module)
BACKBONE_NORM: dict[str, Any] = {"eps": 1e-3, "momentum": 0.01}
HEAD_NORM: dict[str, Any] = {"eps": 1e-5, "momentum": 0.1}


def sparse_block(conv: sparse.SparseConvolution, norm: dict[str, Any] = BACKBONE_NORM) -> sparse.SparseSequential:
    return sparse.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels, **norm), nn.ReLU())


def sparse_stage(down: sparse.SparseConvolution, residual: bool, bias: bool) -> sparse.SparseSequential:
    """A strided block, and two units at its resolution."""
    units = (submanifold_unit(down.ndim, down.out_channels, residual, bias) for _ in range(2))
    return sparse.SparseSequential(sparse_block(down), *units)


def dense_block(conv: nn.Conv2d | nn.ConvTranspose2d, norm: dict[str, Any] = BACKBONE_NORM) -> list[nn.Module]:
    """A list, because checkpoints number the layers of several blocks in one sequence."""
    return [conv, nn.BatchNorm2d(conv.out_channels, **norm), nn.ReLU()]


def submanifold_unit(axes: int, channels: int, residual: bool, bias: bool) -> nn.Module:
    """What a sparse stage repeats. Only a residual unit can have a `bias`."""
    layer = sparse.SubMConv3d if axes == 3 else sparse.SubMConv2d
    if residual:
        return SparseResidual(lambda: layer(channels, channels, 3, bias=bias), nn.BatchNorm1d, channels)
    return sparse_block(layer(channels, channels, 3, bias=False))


def dense_unit(channels: int, residual: bool, bias: bool) -> nn.Module:
    if residual:
        return Residual(lambda: nn.Conv2d(channels, channels, 3, padding=1, bias=bias), nn.BatchNorm2d, channels)
    return nn.Sequential(*dense_block(nn.Conv2d(channels, channels, 3, padding=1, bias=False)))


def fully_connected(c_in: int, widths: Sequence[int], dropout: float = 0, as_conv: bool = False) -> nn.Sequential:
    """With any dropout between the blocks. `as_conv` takes `[N, C, 1]`, as some checkpoints' shapes ask."""
    layers: list[nn.Module] = []
    for a, b in itertools.pairwise((c_in, *widths)):
        layers += [nn.Dropout(dropout)] if layers and dropout else []
        layers += [
            nn.Conv1d(a, b, 1, bias=False) if as_conv else nn.Linear(a, b, bias=False),
            nn.BatchNorm1d(b),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers)


def kaiming_(module: M, mode: Literal["fan_in", "fan_out"] = "fan_in") -> M:
    """Draw the weights of the convolutions in `module` anew, and zero their biases."""
    for conv in module.modules():
        if isinstance(conv, nn.Conv1d | nn.Conv2d | sparse.SparseConvolution):
            nn.init.kaiming_normal_(conv.weight, mode=mode)
            if conv.bias is not None:
                nn.init.zeros_(conv.bias)
    return module


class Residual(nn.Module):
    def __init__(self, make_conv: Callable[[], nn.Module], norm: type[nn.Module], channels: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = make_conv(), norm(channels, **BACKBONE_NORM)
        self.conv2, self.bn2 = make_conv(), norm(channels, **BACKBONE_NORM)

    def forward(self, x: Any) -> Any:
        inner: Tensor = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(inner)) + x).relu()


class SparseResidual(Residual, sparse.SparseModule):
    def forward(self, x: sparse.SparseConvTensor) -> sparse.SparseConvTensor:
        inner = x.replace_feature(self.bn1(self.conv1(x).features).relu())
        return x.replace_feature((self.bn2(self.conv2(inner).features) + x.features).relu())
