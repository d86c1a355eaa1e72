"""pcdet's building blocks under the names and with the arguments that the backbones of OpenPCDet's forks import."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from pcdet import sparse
from pcdet.models.layers.blocks import ProjectingResidual, SparseResidual

MakeNorm = Callable[[int], nn.Module]

_CONVOLUTIONS: dict[int, dict[str, Any]] = {
    2: {"subm": sparse.SubMConv2d, "spconv": sparse.SparseConv2d, "inverseconv": sparse.SparseInverseConv2d},
    3: {"subm": sparse.SubMConv3d, "spconv": sparse.SparseConv3d, "inverseconv": sparse.SparseInverseConv3d},
}


def post_act_block(
    in_channels: int,
    out_channels: int,
    kernel_size: Any,
    indice_key: str | None = None,
    stride: Any = 1,
    padding: Any = 0,
    conv_type: str = "subm",
    norm_fn: MakeNorm | None = None,
    *,
    axes: int = 3,
) -> sparse.SparseSequential:
    """Build a sparse convolution without a bias, a norm and a ReLU.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The size of the window, in cells.
        indice_key: The name under which an inverse layer finds a strided one.
        stride: The stride, which only `spconv` reads.
        padding: The padding, likewise.
        conv_type: `subm`, `spconv` or `inverseconv`.
        norm_fn: Makes the norm from its channels. By default it is torch's BatchNorm.
        axes: 2 or 3.

    Returns:
        The three layers.

    Raises:
        ValueError: If `conv_type` is none of those.
    """
    if conv_type not in _CONVOLUTIONS[axes]:
        raise ValueError(f"conv_type must be one of {', '.join(_CONVOLUTIONS[axes])}, not {conv_type!r}")
    window = {"stride": stride, "padding": padding} if conv_type == "spconv" else {}
    kind = _CONVOLUTIONS[axes][conv_type]
    conv = kind(in_channels, out_channels, kernel_size, bias=False, indice_key=indice_key, **window)
    return sparse.SparseSequential(conv, (norm_fn or nn.BatchNorm1d)(out_channels), nn.ReLU())


class SparseBasicBlock(SparseResidual):
    """A residual pair of submanifold convolutions of size 3.

    Args:
        inplanes: The channels of the input.
        planes: The channels of the output.
        stride: Has no effect, since a submanifold layer has none.
        bias: Whether the convolutions have a bias. By default they do.
        norm_fn: Makes a norm from its channels. By default it is torch's BatchNorm.
        downsample: A sparse layer for the shortcut, which is needed if the channels change.
        indice_key: Has no effect: layers share their tables without it.
    """

    _axes: ClassVar[int] = 3

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        bias: bool | None = None,
        norm_fn: MakeNorm | None = None,
        downsample: nn.Module | None = None,
        indice_key: str | None = None,
    ) -> None:
        kind = _CONVOLUTIONS[self._axes]["subm"]
        convs = (kind(channels, planes, 3, bias=bias is None or bias) for channels in (inplanes, planes))
        super().__init__(convs.__next__, nn.BatchNorm1d, planes)
        self.bn1, self.bn2 = ((norm_fn or nn.BatchNorm1d)(planes) for _ in range(2))
        self.relu = nn.ReLU()  # subclasses call it
        self.downsample = downsample
        self.stride = stride

    def shortcut(self, x: Any) -> Tensor:
        """Give the features that are added before the last ReLU.

        Args:
            x: The block's input.

        Returns:
            `[rows, planes]`.
        """
        return (x if self.downsample is None else self.downsample(x)).features


class SparseBasicBlock2d(SparseBasicBlock):
    """`SparseBasicBlock` on two axes, where it has no argument `bias`.

    Args:
        inplanes: The channels of the input.
        planes: The channels of the output.
        stride: Has no effect.
        norm_fn: Makes a norm from its channels.
        downsample: A sparse layer for the shortcut.
        indice_key: Has no effect.
    """

    _axes = 2

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        norm_fn: MakeNorm | None = None,
        downsample: nn.Module | None = None,
        indice_key: str | None = None,
    ) -> None:
        super().__init__(inplanes, planes, stride, True, norm_fn, downsample, indice_key)


class BasicBlock(ProjectingResidual):
    """A residual pair of dense convolutions of size 3, on a map `[B, C, y, x]`.

    Args:
        inplanes: The channels of the input.
        planes: The channels of the output.
        stride: The first convolution's.
        padding: Likewise.
        downsample: Whether the shortcut has a 1 x 1 convolution, which is needed if the shape changes.
    """

    def __init__(self, inplanes: int, planes: int, stride: int = 1, padding: int = 1, downsample: bool = False) -> None:
        super().__init__(inplanes, planes, stride)
        self.conv1.padding = (padding, padding)  # type: ignore[assignment]
        if not downsample:
            self.downsample_layer = nn.Sequential()
