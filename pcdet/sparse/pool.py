"""Max pooling."""

from typing import ClassVar

from pcdet.ops.pooling import sparse_max_pool
from pcdet.sparse.tensor import SparseConvTensor
from pcdet.sparse.windowed import Size, WindowedLayer


class SparseMaxPool(WindowedLayer):
    """The maximum over the active sites in each window. A stride of None is the kernel size."""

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
        stride = kernel_size if stride is None else stride
        super().__init__(ndim, kernel_size, stride, padding, dilation, indice_key, name)

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        path = self._regular_path(self._sites_of(x))
        return self._arrive(x, sparse_max_pool(path.source.to_sites(x._features), path.neighbours), path)


class _FixedAxesPool(SparseMaxPool):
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
    _axes = 2


class SparseMaxPool3d(_FixedAxesPool):
    _axes = 3
