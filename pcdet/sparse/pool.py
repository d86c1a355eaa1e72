"""Sparse max pooling layers."""

from typing import ClassVar

from pcdet.ops.pooling import sparse_max_pool
from pcdet.sparse.tensor import SparseConvTensor
from pcdet.sparse.windowed import Size, WindowedLayer


class SparseMaxPool(WindowedLayer):
    """The maximum of each channel over the active sites in each window.

    Inactive sites do not count as zeros, so a maximum can be negative. An output is active if its window covers an
    active input. Each size is one integer for all axes, or one for each in the order (z,) y, x.

    Args:
        ndim: The number of axes, 2 or 3.
        kernel_size: The size of the window, in cells.
        stride: The step from one window to the next, in cells. The kernel size, if None.
        padding: The inactive cells that are added to both ends of each axis.
        dilation: The step from one tap of the window to the next, in cells.
        indice_key: The name under which an inverse convolution finds this layer.
        algo: Tunes spconv's kernels, and has no effect.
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
        features = sparse_max_pool(sites.to_sites(x._features), pair.neighbours)
        return self._output(x, features, pair)


class _FixedAxesPool(SparseMaxPool):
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
        name: str | None = None,
    ) -> None:
        super().__init__(self._axes, kernel_size, stride, padding, dilation, indice_key, name=name)


class SparseMaxPool2d(_FixedAxesPool):
    """Max pooling over y and x. Features go from `[rows, C]` to `[output sites, C]`, sorted by batch, y and x.

    The arguments that are not listed here are described under `SparseMaxPool`.

    Args:
        kernel_size: The size of the window in cells: one integer, or y and x.
        stride: The step from one window to the next, likewise. The kernel size, if None.
        padding: The inactive cells that are added to both ends of each axis, likewise.
        indice_key: The name under which a `SparseInverseConv2d` finds this layer.
    """

    _axes = 2


class SparseMaxPool3d(_FixedAxesPool):
    """Max pooling over z, y and x. Features go from `[rows, C]` to `[output sites, C]`, sorted by batch, z, y and x.

    The arguments that are not listed here are described under `SparseMaxPool`.

    Args:
        kernel_size: The size of the window in cells: one integer, or z, y and x.
        stride: The step from one window to the next, likewise. The kernel size, if None.
        padding: The inactive cells that are added to both ends of each axis, likewise.
        indice_key: The name under which a `SparseInverseConv3d` finds this layer.
    """

    _axes = 3
