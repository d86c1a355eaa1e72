"""HEDNet's encoder-decoder blocks, which go down to coarser levels and come back to their input's resolution.

A submanifold layer cannot pass anything between sites that do not touch, and an ordinary sparse layer fills the grid.
At a coarser level such sites are neighbours. So the way down and up connects them, and leaves the sites as they were.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from pcdet import sparse
from pcdet.models.layers.blocks import (
    BACKBONE_NORM,
    ProjectingResidual,
    dense_block,
    dense_unit,
    kaiming_,
    sparse_block,
    submanifold_unit,
)
from pcdet.sparse.fused_norm import normalised_rows


class EncoderDecoder(nn.Module):
    """Runs `encoder`. Then each of `decoder` enlarges the result, which joins the next finer one under a BatchNorm."""

    def __init__(self, encoder: list[nn.Module], decoder: list[nn.Module], norms: list[nn.Module]) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(encoder)
        self.decoder = nn.ModuleList(decoder)
        self.decoder_norm = nn.ModuleList(norms)

    def forward(self, x: Any) -> Any:
        """A dense or a sparse map, to one of the same shape."""
        levels = []
        for stage in self.encoder:
            x = stage(x)
            levels.append(x)
        x = levels.pop()
        for enlarge, norm in zip(self.decoder, self.decoder_norm, strict=True):
            x = self.normalise(norm, enlarge(x) + levels.pop())
        return x

    def normalise(self, norm: nn.Module, x: Any) -> Any:
        """Apply a BatchNorm to a map."""
        return norm(x)


class SparseEncoderDecoder(EncoderDecoder, sparse.SparseModule):
    """The block on a sparse tensor. Each list has an entry for each level, from the input's down.

    Args:
        axes: 2 or 3.
        width: The channels of every level.
        units: The residual units of each level.
        strides: The stride from the level before. The first is not read.
        kernels: The kernel size of that strided layer.
    """

    def __init__(
        self, axes: int, width: int, units: Sequence[int], strides: Sequence[int], kernels: Sequence[int]
    ) -> None:
        down_type = sparse.SparseConv3d if axes == 3 else sparse.SparseConv2d
        up_type = sparse.SparseInverseConv3d if axes == 3 else sparse.SparseInverseConv2d
        encoder: list[nn.Module] = [sparse.SparseSequential(*residual_units(axes, width, units[0]))]
        decoder: list[nn.Module] = []
        for level in range(1, len(units)):
            kernel = kernels[level]
            key = f"level {level}"
            down = down_type(width, width, kernel, strides[level], kernel // 2, bias=False, indice_key=key)
            encoder.append(sparse.SparseSequential(sparse_block(down), *residual_units(axes, width, units[level])))
            decoder.insert(0, sparse_block(up_type(width, width, kernel, key, bias=False)))
        super().__init__(encoder, decoder, [nn.BatchNorm1d(width, **BACKBONE_NORM) for _ in decoder])

    def normalise(self, norm: nn.Module, x: sparse.SparseConvTensor) -> sparse.SparseConvTensor:
        return x.replace_feature(normalised_rows(norm, x.features, relu=False))


class DenseEncoderDecoder(EncoderDecoder):
    """The block on a map `[B, width, y, x]`, with the arguments of `SparseEncoderDecoder`."""

    def __init__(self, width: int, units: Sequence[int], strides: Sequence[int]) -> None:
        def level_units(level: int) -> list[nn.Module]:
            return [dense_unit(width, residual=True, bias=False) for _ in range(units[level])]

        encoder = level_units(0)  # checkpoints number these one by one, and the other levels as wholes
        decoder: list[nn.Module] = []
        for level in range(1, len(units)):
            stride = strides[level]
            encoder.append(nn.Sequential(ProjectingResidual(width, width, stride), *level_units(level)))
            decoder.insert(0, nn.Sequential(*dense_block(nn.ConvTranspose2d(width, width, stride, stride, bias=False))))
        super().__init__(encoder, decoder, [nn.BatchNorm2d(width, **BACKBONE_NORM) for _ in decoder])
        kaiming_(self.encoder)


def residual_units(axes: int, width: int, count: int) -> list[nn.Module]:
    """Submanifold residual units with biases, whose weights start from Kaiming's distribution."""
    return [kaiming_(submanifold_unit(axes, width, residual=True, bias=True)) for _ in range(count)]
