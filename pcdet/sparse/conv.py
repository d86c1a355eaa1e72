"""Convolution layers. Like torch's they are cross-correlations, and a bias applies at active sites only."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from pcdet.ops.convolution import sparse_convolution
from pcdet.sparse.coordinates import Coordinates, SparseTensorError
from pcdet.sparse.tensor import IndicePair, SparseConvTensor
from pcdet.sparse.windowed import Size, WindowedLayer


class SparseConvolution(WindowedLayer):
    """The base of all sparse convolutions. `weight` is `[out, *kernel, in]`, as in spconv 2.

    `algo`, `fp32_accum` and `large_kernel_fast_algo` tune spconv's kernels, and have no effect.
    """

    _axes: ClassVar[int]
    subm: ClassVar[bool] = False
    inverse: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: object = None,
        fp32_accum: bool | None = None,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(self._axes, kernel_size, stride, padding, dilation, indice_key, name)
        if groups != 1:
            raise ValueError("grouped sparse convolution is not implemented: use groups=1")
        if self.subm:  # always centred and unstrided, whatever was asked, as in spconv
            self.stride = [1] * self.ndim
            self.padding = [k // 2 * d for k, d in zip(self.kernel_size, self.dilation, strict=True)]
        self.in_channels, self.out_channels = in_channels, out_channels
        self.weight = nn.Parameter(torch.empty(out_channels, *self.kernel_size, in_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        sites, channels = self._sites_of(x), x._features.shape[1]
        if channels != self.in_channels:
            raise SparseTensorError(f"{self} takes {self.in_channels} channels, but got {channels}")
        if self.inverse:
            return self._inverse(x, sites)
        if self.subm or (self._pointwise and not any(self.padding)):
            return self._submanifold(x, sites)
        path = self._regular_path(sites)
        features = sparse_convolution(sites.to_sites(x._features), self._matrices(), path.neighbours)
        return self._arrive(x, self._biased(features), path)

    def _submanifold(self, x: SparseConvTensor, sites: Coordinates) -> SparseConvTensor:
        window, matrices = self._window, self._matrices()
        if self._pointwise:
            return x.replace_feature(self._biased(x._features @ matrices[0]))
        at_sites = sites.to_sites(x._features)
        features = sites.to_rows(sparse_convolution(at_sites, matrices, sites.submanifold(window)))
        if sites.has_duplicates:  # the centre tap reads the row itself, not its site's mean
            kz, ky, kx = window.kernel
            centre = matrices[(kz // 2 * ky + ky // 2) * kx + kx // 2]
            features = features + (x._features - sites.to_rows(at_sites)) @ centre
        return x.replace_feature(self._biased(features))

    def _inverse(self, x: SparseConvTensor, sites: Coordinates) -> SparseConvTensor:
        path = self._path_to_undo(x, sites)
        features = sparse_convolution(sites.to_sites(x._features), self._matrices(), path.neighbours.transposed)
        return x._derive(self._biased(path.source.to_rows(features)), path.source)

    def _path_to_undo(self, x: SparseConvTensor, sites: Coordinates) -> IndicePair:
        layer = f"the inverse layer with indice_key {self.indice_key!r}"
        path = x.indice_dict.get(self.indice_key or "")
        if path is None:
            raise SparseTensorError(
                f"{layer} has no strided or pooling layer to undo; its input knows {sorted(x.indice_dict)}. "
                "A tensor that you make yourself needs indice_dict=x.indice_dict."
            )
        if path.window.kernel != self._window.kernel:
            raise SparseTensorError(f"{layer} must have the kernel size of the layer that it undoes")
        if not sites.same_sites(path.target):
            raise SparseTensorError(
                f"{layer} got other active sites ({len(sites.keys)}) "
                f"than the layer that it undoes produced ({len(path.target.keys)})"
            )
        return path

    @property
    def _pointwise(self) -> bool:
        return max(*self.kernel_size, *self.stride) == 1

    def _matrices(self) -> Tensor:
        """`[taps, in, out]`."""
        if self._pointwise:  # spconv reshapes this one and does not transpose it; checkpoints depend on that
            return self.weight.reshape(1, self.in_channels, self.out_channels)
        return self.weight.flatten(1, -2).permute(1, 2, 0)

    def _biased(self, features: Tensor) -> Tensor:
        return features if self.bias is None else features + self.bias.to(features.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}"


class SparseConv2d(SparseConvolution):
    """Activates every output that reads an active input. Rows come out sorted by (batch, y, x)."""

    _axes = 2


class SparseConv3d(SparseConvolution):
    """Activates every output that reads an active input. Rows come out sorted by (batch, z, y, x)."""

    _axes = 3


class SubMConv2d(SparseConvolution):
    """A centred kernel at the input's own rows, in their order."""

    _axes, subm = 2, True


class SubMConv3d(SparseConvolution):
    """A centred kernel at the input's own rows, in their order."""

    _axes, subm = 3, True


class _InverseConvolution(SparseConvolution):
    inverse = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        indice_key: str,
        bias: bool = True,
        algo: object = None,
        fp32_accum: bool | None = None,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias=bias, indice_key=indice_key, name=name)


class SparseInverseConv2d(_InverseConvolution):
    """A transposed convolution back to the rows that the layer with the same `indice_key` received."""

    _axes = 2


class SparseInverseConv3d(_InverseConvolution):
    """A transposed convolution back to the rows that the layer with the same `indice_key` received."""

    _axes = 3
