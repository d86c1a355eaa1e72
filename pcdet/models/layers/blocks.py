"""Convolution, BatchNorm and ReLU, as the backbones and heads use them.

A *block* is those three in a row. A *unit* keeps the resolution and the channels, and is either one block or a
residual pair of them. A *stage* is a strided block and the units after it. The order and the names of the layers are
checkpoint keys.

The ReLU is not in place: that would keep no less for backward, and torch refuses it after a backward hook.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from pcdet import sparse
from pcdet.sparse.folded_norm import normalised_features

M = TypeVar("M", bound=nn.Module)

BACKBONE_NORM: dict[str, Any] = {"eps": 1e-3, "momentum": 0.01}
"""The options of BatchNorm in encoders and backbones."""
HEAD_NORM: dict[str, Any] = {"eps": 1e-5, "momentum": 0.1}
"""The options of BatchNorm in heads, which are torch's defaults."""


def sparse_block(conv: sparse.SparseConvolution, norm: dict[str, Any] = BACKBONE_NORM) -> sparse.SparseSequential:
    """The sparse convolution `conv`, a BatchNorm with the options `norm`, and a ReLU."""
    return sparse.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels, **norm), nn.ReLU())


def sparse_stage(down: sparse.SparseConvolution, residual: bool, bias: bool, units: int = 2) -> sparse.SparseSequential:
    """One level of a sparse backbone: a strided block, and units at its resolution.

    Args:
        down: The strided convolution. The units take their axes and channels from it.
        residual: Whether the units are residual.
        bias: Whether the convolutions of residual units have a bias.
        units: How many there are.
    """
    layers = [submanifold_unit(down.ndim, down.out_channels, residual, bias) for _ in range(units)]
    return sparse.SparseSequential(sparse_block(down), *layers)


def dense_block(conv: nn.Conv2d | nn.ConvTranspose2d, norm: dict[str, Any] = BACKBONE_NORM) -> list[nn.Module]:
    """The dense convolution `conv`, a BatchNorm with the options `norm`, and a ReLU.

    They come as a list, because checkpoints number the layers of several blocks in one sequence.
    """
    return [conv, nn.BatchNorm2d(conv.out_channels, **norm), nn.ReLU()]


def submanifold_unit(axes: int, channels: int, residual: bool, bias: bool) -> nn.Module:
    """What a sparse stage repeats: submanifold convolutions of size 3, which keep the active sites.

    Args:
        axes: 2 or 3.
        channels: Of both the input and the output.
        residual: Whether it is a `SparseResidual`, or else a single block.
        bias: Whether the convolutions of a residual unit have a bias. A single block never has one.
    """
    conv_type: type[sparse.SparseConvolution]
    if axes == 3:
        conv_type = sparse.SubMConv3d
    else:
        conv_type = sparse.SubMConv2d
    if residual:
        return SparseResidual(lambda: conv_type(channels, channels, 3, bias=bias), nn.BatchNorm1d, channels)
    return sparse_block(conv_type(channels, channels, 3, bias=False))


def dense_unit(channels: int, residual: bool, bias: bool) -> nn.Module:
    """The counterpart of `submanifold_unit` for a dense map, `[B, channels, y, x]`, whose shape it keeps."""
    if residual:
        return Residual(lambda: nn.Conv2d(channels, channels, 3, padding=1, bias=bias), nn.BatchNorm2d, channels)
    conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
    return nn.Sequential(*dense_block(conv))


def fully_connected(c_in: int, widths: Sequence[int], dropout: float = 0, as_conv: bool = False) -> nn.Sequential:
    """An MLP whose blocks are a linear layer, a BatchNorm and a ReLU: `[N, c_in]` -> `[N, widths[-1]]`.

    Args:
        c_in: The channels of the input.
        widths: The output channels of each block.
        dropout: The probability of dropout between blocks. None follows the last.
        as_conv: Whether the linear layers are 1x1 convolutions over `[N, C, 1]`, as some checkpoints' shapes ask.
    """
    layers: list[nn.Module] = []
    for in_channels, out_channels in itertools.pairwise((c_in, *widths)):
        if layers and dropout:
            layers.append(nn.Dropout(dropout))
        if as_conv:
            layers.append(nn.Conv1d(in_channels, out_channels, 1, bias=False))
        else:
            layers.append(nn.Linear(in_channels, out_channels, bias=False))
        layers.append(nn.BatchNorm1d(out_channels))
        layers.append(nn.ReLU())
    return nn.Sequential(*layers)


def kaiming_(module: M, mode: Literal["fan_in", "fan_out"] = "fan_in") -> M:
    """Draw the weights of the convolutions in `module` anew, by Kaiming's normal rule, and zero their biases.

    Args:
        module: Changed in place. Its linear layers and transposed convolutions are left alone.
        mode: Whether the variance is kept going forward (`fan_in`) or backward (`fan_out`).

    Returns:
        The module itself.
    """
    for layer in module.modules():
        if not isinstance(layer, nn.Conv1d | nn.Conv2d | sparse.SparseConvolution):
            continue
        nn.init.kaiming_normal_(layer.weight, mode=mode)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return module


class Residual(nn.Module):
    """ResNet's basic block: two convolutions with BatchNorm, and the input added before the last ReLU.

    Args:
        make_conv: Makes a convolution that keeps its input's shape. It is called twice.
        norm: The BatchNorm class that suits that convolution.
        channels: Of both the input and the output.
    """

    def __init__(self, make_conv: Callable[[], nn.Module], norm: type[nn.Module], channels: int) -> None:
        super().__init__()
        self.conv1 = make_conv()
        self.bn1 = norm(channels, **BACKBONE_NORM)
        self.conv2 = make_conv()
        self.bn2 = norm(channels, **BACKBONE_NORM)

    def forward(self, x: Any) -> Any:
        """`[B, channels, y, x]` -> the same shape."""
        hidden: Tensor = self.bn1(self.conv1(x)).relu()
        hidden = self.bn2(self.conv2(hidden))
        return (hidden + self.shortcut(x)).relu()

    def shortcut(self, x: Any) -> Tensor:
        """What is added before the last ReLU."""
        return x


class ProjectingResidual(Residual):
    """`Residual` on a dense map, which may change the width and the resolution. Its shortcut has a layer for that."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        first = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        second = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        super().__init__(iter((first, second)).__next__, nn.BatchNorm2d, out_channels)
        projection = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
        self.downsample_layer = nn.Sequential(projection, nn.BatchNorm2d(out_channels, **BACKBONE_NORM))

    def shortcut(self, x: Tensor) -> Tensor:
        return self.downsample_layer(x)


class SparseResidual(Residual, sparse.SparseModule):
    """`Residual` with submanifold convolutions. They keep the rows, so the input is added row by row."""

    def forward(self, x: sparse.SparseConvTensor) -> sparse.SparseConvTensor:
        """Features `[rows, channels]` -> the same shape, on the same coordinates."""
        hidden = normalised_features(self.conv1, self.bn1, x, relu=True)
        hidden = normalised_features(self.conv2, self.bn2, x.replace_feature(hidden), relu=False)
        return x.replace_feature((hidden + self.shortcut(x)).relu())

    def shortcut(self, x: Any) -> Tensor:
        return x.features
