"""What convolution and pooling layers share: a window, and the way to its outputs."""

from collections.abc import Iterable

from torch import Tensor

from pcdet.ops.window import Window
from pcdet.sparse.base import SparseModule
from pcdet.sparse.coordinates import Coordinates, SparseTensorError, as_three_axes
from pcdet.sparse.tensor import IndicePair, SparseConvTensor

Size = int | Iterable[int]  # one value for all axes, or one for each


class WindowedLayer(SparseModule):
    """A layer that slides a window over a sparse tensor with `ndim` axes.

    As in spconv, `kernel_size`, `stride`, `padding` and `dilation` are kept as lists with one entry for each axis.
    """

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
        self.ndim = ndim
        self.indice_key = indice_key
        self.kernel_size = self._per_axis("kernel_size", kernel_size, minimum=1)
        self.stride = self._per_axis("stride", stride, minimum=1)
        self.padding = self._per_axis("padding", padding, minimum=0)
        self.dilation = self._per_axis("dilation", dilation, minimum=1)

    def _per_axis(self, name: str, value: Size, minimum: int) -> list[int]:
        """The argument called `name` as one checked integer for each axis."""
        if isinstance(value, Iterable):
            values = [int(item) for item in value]
        else:
            values = [int(value)] * self.ndim
        if len(values) != self.ndim or min(values) < minimum:
            raise ValueError(f"{name} must be one integer or {self.ndim}, each at least {minimum}, not {value}")
        return values

    @property
    def _window(self) -> Window:
        """The geometry with three axes, as the operators take it."""
        return Window(
            kernel=as_three_axes(self.kernel_size, 1),
            stride=as_three_axes(self.stride, 1),
            padding=as_three_axes(self.padding, 0),
            dilation=as_three_axes(self.dilation, 1),
        )

    def _sites_of(self, x: SparseConvTensor) -> Coordinates:
        """The coordinates of an input, which must be a sparse tensor with this layer's axes."""
        if not isinstance(x, SparseConvTensor):
            raise SparseTensorError(f"{type(self).__name__} takes a SparseConvTensor, not a {type(x).__name__}")
        if len(x.spatial_shape) != self.ndim:
            raise SparseTensorError(f"{type(self).__name__} got a tensor with {len(x.spatial_shape)} axes")
        return x._sites()

    def _indice_pair(self, source: Coordinates) -> IndicePair:
        """The outputs whose window covers a site of `source`, and the table to them."""
        window = self._window
        target, neighbours = source.regular(window)
        return IndicePair(source, target, window, neighbours)

    def _output(self, x: SparseConvTensor, features: Tensor, pair: IndicePair) -> SparseConvTensor:
        """The tensor with `features` at the pair's target. It remembers the pair under `indice_key`."""
        output = x._derive(features, pair.target)
        if self.indice_key is not None:
            output.indice_dict[self.indice_key] = pair
        return output

    def extra_repr(self) -> str:
        """The window, as `print(layer)` shows it."""
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}, dilation={self.dilation}"
