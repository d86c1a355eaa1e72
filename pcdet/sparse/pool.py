"""Sparse pooling layers. Inactive sites do not count, neither as zeros nor in a mean's divisor."""

from typing import ClassVar

import torch
from torch import Tensor

from pcdet.ops.neighbours import group_valid_rows
from pcdet.ops.pooling import sparse_max_pool
from pcdet.ops.tables import Neighbours
from pcdet.sparse.base import SparseModule
from pcdet.sparse.tensor import SparseConvTensor
from pcdet.sparse.windowed import Size, WindowedLayer


class _WindowedPool(WindowedLayer):
    """What the two kinds of pooling share.

    Args:
        ndim: The number of axes, 1 to 3.
        kernel_size: The size of the window, in cells.
        stride: The step from one window to the next, in cells. The kernel size, if None.
        padding: The inactive cells that are added to both ends of each axis.
        dilation: The step from one tap of the window to the next, in cells.
        indice_key: The name under which an inverse convolution finds this layer.
        algo: Tunes spconv's kernels, and has no effect.
        record_voxel_count: Serves spconv's export to TensorRT, and has no effect.
        name: A label of your choice.

    Raises:
        ValueError: If a size is too small or has the wrong number of axes.
    """

    def __init__(
        self,
        ndim: int,
        kernel_size: Size = 3,
        stride: Size | None = 1,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: str | None = None,
        *,
        algo: object = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        if stride is None:
            stride = kernel_size
        super().__init__(ndim, kernel_size, stride, padding, dilation, indice_key, name)

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        """Pool a sparse tensor.

        Args:
            x: With features `[rows, C]`, and as many axes as the layer.

        Returns:
            A tensor with features `[output sites, C]`, sorted by batch, (z,) y and x.

        Raises:
            SparseTensorError: If the axes differ from the layer's, or the kernel does not fit the grid.
        """
        sites = self._sites_of(x)
        pair = self._indice_pair(sites)
        features = self._pool(sites.to_sites(x._features), pair.neighbours)
        return self._output(x, features, pair)

    def _pool(self, features: Tensor, neighbours: Neighbours) -> Tensor:
        """`[sites, C]` -> `[output sites, C]`."""
        raise NotImplementedError


class SparseMaxPool(_WindowedPool):
    """The maximum of each channel over the active sites in each window.

    Inactive sites do not count as zeros, so a maximum can be negative. An output is active if its window covers an
    active input. Each size is one integer for all axes, or one for each in the order (z,) y, x.

    The arguments are those of `SparseMaxPool3d`, after `ndim`, the number of axes. The stride is 1 by default.
    """

    def _pool(self, features: Tensor, neighbours: Neighbours) -> Tensor:
        return sparse_max_pool(features, neighbours)


class SparseAvgPool(_WindowedPool):
    """The mean of each channel over the active sites in each window. The arguments are those of `SparseMaxPool`."""

    def _pool(self, features: Tensor, neighbours: Neighbours) -> Tensor:
        sums = group_valid_rows(features, neighbours.table).sum(1, dtype=_sum_type(features))
        return (sums / (neighbours.table >= 0).sum(1, keepdim=True)).to(features.dtype)


class _FixedAxesPool(_WindowedPool):
    """A pooling whose class gives the number of axes. As in spconv, its stride defaults to the kernel size."""

    _axes: ClassVar[int]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        indice_key: str | None = None,
        algo: object = None,
        *,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(self._axes, kernel_size, stride, padding, dilation, indice_key, name=name)


class SparseMaxPool2d(_FixedAxesPool, SparseMaxPool):
    """Max pooling over y and x. Features go from `[rows, C]` to `[output sites, C]`, sorted by batch, y and x.

    `dilation` is the step from one tap to the next. `algo` and `record_voxel_count` are spconv's, and have no effect.

    Args:
        kernel_size: The size of the window in cells: one integer, or y and x.
        stride: The step from one window to the next, likewise. The kernel size, if None.
        padding: The inactive cells that are added to both ends of each axis, likewise.
        indice_key: The name under which a `SparseInverseConv2d` finds this layer.
    """

    _axes = 2


class SparseMaxPool3d(_FixedAxesPool, SparseMaxPool):
    """Max pooling over z, y and x. Features go from `[rows, C]` to `[output sites, C]`, sorted by batch, z, y and x.

    `dilation` is the step from one tap to the next. `algo` and `record_voxel_count` are spconv's, and have no effect.

    Args:
        kernel_size: The size of the window in cells: one integer, or z, y and x.
        stride: The step from one window to the next, likewise. The kernel size, if None.
        padding: The inactive cells that are added to both ends of each axis, likewise.
        indice_key: The name under which a `SparseInverseConv3d` finds this layer.
    """

    _axes = 3


class SparseMaxPool1d(_FixedAxesPool, SparseMaxPool):
    """`SparseMaxPool2d` over one axis."""

    _axes = 1


class SparseAvgPool1d(_FixedAxesPool, SparseAvgPool):
    """`SparseAvgPool` over one axis, with the arguments of `SparseMaxPool1d`."""

    _axes = 1


class SparseAvgPool2d(_FixedAxesPool, SparseAvgPool):
    """`SparseAvgPool` over y and x, with the arguments of `SparseMaxPool2d`."""

    _axes = 2


class SparseAvgPool3d(_FixedAxesPool, SparseAvgPool):
    """`SparseAvgPool` over z, y and x, with the arguments of `SparseMaxPool3d`."""

    _axes = 3


class SparseGlobalMaxPool(SparseModule):
    """The maximum of each channel over all of a frame's active sites."""

    def forward(self, x: SparseConvTensor) -> Tensor:
        """`[batch, C]`, with zeros for a frame without sites."""
        return _reduce_frames(x, "amax")


class SparseGlobalAvgPool(SparseModule):
    """The mean of each channel over all of a frame's active sites."""

    def forward(self, x: SparseConvTensor) -> Tensor:
        """`[batch, C]`, with zeros for a frame without sites."""
        return _reduce_frames(x, "mean")


def _reduce_frames(x: SparseConvTensor, how: str) -> Tensor:
    sites = x._sites()
    features = sites.to_sites(x._features)
    widened = features.to(_sum_type(features))
    frames = (sites.keys // x.spatial_size)[:, None].expand_as(features)
    # torch shares a maximum's gradient with any equal value, even with the one that it started from. A NaN equals none.
    pooled = widened.new_full((x.batch_size, features.shape[1]), torch.nan)
    pooled = pooled.scatter_reduce(0, frames, widened, how, include_self=False)
    has_sites = torch.zeros_like(pooled, dtype=torch.bool).scatter_(0, frames, True)
    return pooled.where(has_sites, 0).to(features.dtype)


def _sum_type(features: Tensor) -> torch.dtype:
    return torch.promote_types(features.dtype, torch.float32)
