"""What convolution and pooling layers share: a window, and the way to its outputs."""

from collections.abc import Iterable

from torch import Tensor

from pcdet.ops.window import Window
from pcdet.sparse.coordinates import Coordinates, SparseTensorError, as_three_axes
from pcdet.sparse.modules import SparseModule
from pcdet.sparse.tensor import IndicePair, SparseConvTensor

Size = int | Iterable[int]  # one value for all axes, or one for each


class WindowedLayer(SparseModule):
    def __init__(
        self,
        ndim: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size,
        indice_key: str | None,
        name: str | None,
    ) -> None:
        super().__init__(name)
        self.ndim, self.indice_key = ndim, indice_key
        self.kernel_size = self._per_axis("kernel_size", kernel_size, 1)
        self.stride = self._per_axis("stride", stride, 1)
        self.padding = self._per_axis("padding", padding, 0)
        self.dilation = self._per_axis("dilation", dilation, 1)

    def _per_axis(self, name: str, value: Size, least: int) -> list[int]:
        values = [int(item) for item in value] if isinstance(value, Iterable) else [int(value)] * self.ndim
        if len(values) != self.ndim or min(values) < least:
            raise ValueError(f"{name} must be one integer or {self.ndim}, each at least {least}, not {value}")
        return values

    @property
    def _window(self) -> Window:
        return Window(
            kernel=as_three_axes(self.kernel_size, 1),
            stride=as_three_axes(self.stride, 1),
            padding=as_three_axes(self.padding, 0),
            dilation=as_three_axes(self.dilation, 1),
        )

    def _sites_of(self, x: SparseConvTensor) -> Coordinates:
        if not isinstance(x, SparseConvTensor):
            raise SparseTensorError(f"{type(self).__name__} takes a SparseConvTensor, not a {type(x).__name__}")
        if len(x.spatial_shape) != self.ndim:
            raise SparseTensorError(f"{type(self).__name__} got a tensor with {len(x.spatial_shape)} axes")
        return x._sites()

    def _regular_path(self, source: Coordinates) -> IndicePair:
        target, neighbours = source.regular(self._window)
        return IndicePair(source, target, self._window, neighbours)

    def _arrive(self, x: SparseConvTensor, features: Tensor, path: IndicePair) -> SparseConvTensor:
        """The output at the end of `path`, which is remembered under `indice_key`."""
        output = x._derive(features, path.target)
        if self.indice_key is not None:
            output.indice_dict[self.indice_key] = path
        return output

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={getattr(self, key)}" for key in ("kernel_size", "stride", "padding", "dilation"))
