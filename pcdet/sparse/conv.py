"""Sparse convolution layers. Like torch's they are cross-correlations, and a bias applies at active sites only.

The four kinds differ only in where their outputs are, and so in the neighbour table that they hand to one operator.
"""

import math
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from pcdet.ops.convolution import FixedNorm, normalised_convolution, sparse_convolution
from pcdet.sparse.coordinates import Coordinates, SparseTensorError
from pcdet.sparse.tensor import IndicePair, SparseConvTensor
from pcdet.sparse.windowed import Size, WindowedLayer


class SparseConvolution(WindowedLayer):
    """The base of all sparse convolutions. Build one of its subclasses, and use this class with `isinstance`.

    At its active sites, the output is that of a dense convolution over a grid with zeros at the inactive ones.
    Each size is one integer for all axes, or one for each in the order (z,) y, x.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The size of the window, in cells.
        stride: The step from one window to the next, in cells.
        padding: The inactive cells that are added to both ends of each axis.
        dilation: The step from one tap of the window to the next, in cells.
        groups: Must be 1.
        bias: Whether to add a learnt bias at the active sites.
        indice_key: The name under which an inverse layer finds a strided one. Neighbour tables are shared without it.
        algo: Tunes spconv's kernels, and has no effect.
        fp32_accum: Has no effect: sums are always kept in float32 or better.
        record_voxel_count: Serves spconv's export to TensorRT, and has no effect.
        large_kernel_fast_algo: Tunes spconv's kernels, and has no effect.
        name: A label of your choice.

    Attributes:
        weight: `[out_channels, *kernel_size, in_channels]`, as in spconv 2. As there, a layer whose kernel size and
            stride are 1 reads this memory as an `[in_channels, out_channels]` matrix.
        bias: `[out_channels]`, or None.

    Raises:
        ValueError: If a size is too small or has the wrong number of axes, or `groups` is not 1.
    """

    _axes: ClassVar[int]
    subm: ClassVar[bool] = False
    """Whether this is a submanifold layer."""
    inverse: ClassVar[bool] = False
    """Whether this is an inverse layer."""
    transposed: ClassVar[bool] = False
    """Whether this is a transposed layer."""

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
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(self._axes, kernel_size, stride, padding, dilation, indice_key, name)
        if groups != 1:
            raise ValueError("grouped sparse convolution is not implemented: use groups=1")
        if self.subm:  # always centred and unstrided, whatever was asked, as in spconv
            self.stride = [1] * self.ndim
            self.padding = [size // 2 * step for size, step in zip(self.kernel_size, self.dilation, strict=True)]
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.weight = nn.Parameter(torch.empty(out_channels, *self.kernel_size, in_channels))
        self.bias: nn.Parameter | None
        if bias:
            self.bias = nn.Parameter(torch.empty(out_channels))
        else:
            self.bias = None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias anew, uniformly within 1 / sqrt(fan-in) of zero, as torch's layers do."""
        fan_in = self.in_channels * math.prod(self.kernel_size)
        bound = 1 / math.sqrt(fan_in)
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        """Convolve a sparse tensor.

        Args:
            x: With features `[rows, in_channels]`, and as many axes as the layer.

        Returns:
            A tensor with features `[output rows, out_channels]`. Each subclass says which rows those are.

        Raises:
            SparseTensorError: If the channels or the axes differ from the layer's, the kernel does not fit the grid,
                or an inverse layer gets other sites than its partner produced.
        """
        sites = self._sites_of(x)
        self._check_channels(x)
        if self.inverse:
            return self._inverse(x, sites)
        if self._is_pointwise and (self.subm or not any(self.padding)):
            return self._pointwise(x)
        if self.subm:
            return self._submanifold(x, sites)
        return self._regular(x, sites)

    def _forward_with_norm(self, x: SparseConvTensor, norm: FixedNorm) -> SparseConvTensor:
        """`forward` and a BatchNorm in one, for the layers and inputs that `folded_norm.can_fold` accepts."""
        sites = self._sites_of(x)
        self._check_channels(x)
        product = partial(normalised_convolution, sites.to_sites(x._features), self._tap_matrices(), self.bias, norm)
        if self.subm:
            return x.replace_feature(sites.to_rows(product(sites.submanifold(self._window))))
        pair = self._indice_pair(sites)
        return self._output(x, product(pair.neighbours), pair)

    def _check_channels(self, x: SparseConvTensor) -> None:
        channels = x._features.shape[1]
        if channels != self.in_channels:
            raise SparseTensorError(f"{self} takes {self.in_channels} channels, but got {channels}")

    def _pointwise(self, x: SparseConvTensor) -> SparseConvTensor:
        """No row reads another, so one matrix product does, without a table."""
        features = x._features @ self._tap_matrices()[0]
        return x.replace_feature(self._add_bias(features))

    def _submanifold(self, x: SparseConvTensor, sites: Coordinates) -> SparseConvTensor:
        """The outputs are the input's rows."""
        window = self._window
        matrices = self._tap_matrices()
        at_sites = sites.to_sites(x._features)
        features = sparse_convolution(at_sites, matrices, sites.submanifold(window))
        features = sites.to_rows(features)
        if sites.has_duplicates:  # the centre tap reads the row itself, not its site's mean
            depth, height, width = window.kernel
            centre_tap = (depth // 2 * height + height // 2) * width + width // 2
            centre_matrix = matrices[centre_tap]
            from_mean = x._features - sites.to_rows(at_sites)
            features = features + from_mean @ centre_matrix
        return x.replace_feature(self._add_bias(features))

    def _regular(self, x: SparseConvTensor, sites: Coordinates) -> SparseConvTensor:
        """The outputs are all sites whose window covers an active input."""
        pair = self._indice_pair(sites)
        features = sparse_convolution(sites.to_sites(x._features), self._tap_matrices(), pair.neighbours)
        return self._output(x, self._add_bias(features), pair)

    def _inverse(self, x: SparseConvTensor, sites: Coordinates) -> SparseConvTensor:
        """The outputs are the rows that the partner received, and its table is read backwards."""
        pair = self._pair_to_undo(x, sites)
        features = sparse_convolution(sites.to_sites(x._features), self._tap_matrices(), pair.neighbours.transposed)
        features = pair.source.to_rows(features)
        return x._derive(self._add_bias(features), pair.source)

    def _pair_to_undo(self, x: SparseConvTensor, sites: Coordinates) -> IndicePair:
        """What the partner left under this layer's `indice_key`, checked against the kernel and the input."""
        layer = f"the inverse layer with indice_key {self.indice_key!r}"
        pair = x.indice_dict.get(self.indice_key or "")
        if pair is None:
            raise SparseTensorError(
                f"{layer} has no strided or pooling layer to undo; its input knows {sorted(x.indice_dict)}. "
                "A tensor that you make yourself needs indice_dict=x.indice_dict."
            )
        if pair.window.kernel != self._window.kernel:
            raise SparseTensorError(f"{layer} must have the kernel size of the layer that it undoes")
        if not sites.same_sites(pair.target):
            raise SparseTensorError(
                f"{layer} got other active sites ({len(sites.keys)}) "
                f"than the layer that it undoes produced ({len(pair.target.keys)})"
            )
        return pair

    @property
    def _is_pointwise(self) -> bool:
        """Whether the kernel size and the stride are 1 along every axis."""
        return max(*self.kernel_size, *self.stride) == 1

    def _tap_matrices(self) -> Tensor:
        """The weight as one matrix for each tap: `[taps, in, out]`."""
        if self._is_pointwise:  # spconv reshapes this one and does not transpose it; checkpoints depend on that
            return self.weight.reshape(1, self.in_channels, self.out_channels)
        return self.weight.flatten(1, -2).permute(1, 2, 0)

    def _add_bias(self, features: Tensor) -> Tensor:
        if self.bias is None:
            return features
        return features + self.bias.to(features.dtype)  # under autocast, a float32 bias would widen the features

    def extra_repr(self) -> str:
        """The channels and the window, as `print(layer)` shows them."""
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}"


class SparseConv2d(SparseConvolution):
    """A regular sparse convolution over y and x, which usually has a stride and downsamples.

    An output is active if its window covers an active input, and the output grid is that of `torch.nn.Conv2d`.
    Features go from `[rows, in_channels]` to `[output sites, out_channels]`, sorted by batch, y and x. Only with a
    kernel size and stride of 1, and no padding, do the rows stay as they are.

    The arguments that are not listed here are described under `SparseConvolution`.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The size of the window in cells: one integer, or y and x.
        stride: The step from one window to the next, likewise.
        padding: The inactive cells that are added to both ends of each axis, likewise.
        indice_key: The name under which a `SparseInverseConv2d` finds this layer.
    """

    _axes = 2


class SparseConv3d(SparseConvolution):
    """A regular sparse convolution over z, y and x, which usually has a stride and downsamples.

    An output is active if its window covers an active input, and the output grid is that of `torch.nn.Conv3d`.
    Features go from `[rows, in_channels]` to `[output sites, out_channels]`, sorted by batch, z, y and x. Only with a
    kernel size and stride of 1, and no padding, do the rows stay as they are.

    The arguments that are not listed here are described under `SparseConvolution`.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The size of the window in cells: one integer, or z, y and x.
        stride: The step from one window to the next, likewise.
        padding: The inactive cells that are added to both ends of each axis, likewise.
        indice_key: The name under which a `SparseInverseConv3d` finds this layer.
    """

    _axes = 3


class SubMConv2d(SparseConvolution):
    """A submanifold convolution over y and x: it computes only at the sites that are active already.

    So the active set does not grow, however many of these are stacked. Features go from `[rows, in_channels]` to
    `[rows, out_channels]`, with the same coordinates in the same order.

    The arguments that are not listed here are described under `SparseConvolution`.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The size of the window in cells: one integer, or y and x.
        stride: Has no effect, as in spconv: the stride is always 1.
        padding: Has no effect, as in spconv: the window is always centred.
    """

    _axes = 2
    subm = True


class SubMConv3d(SparseConvolution):
    """A submanifold convolution over z, y and x: it computes only at the sites that are active already.

    So the active set does not grow, however many of these are stacked. Features go from `[rows, in_channels]` to
    `[rows, out_channels]`, with the same coordinates in the same order.

    The arguments that are not listed here are described under `SparseConvolution`.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The size of the window in cells: one integer, or z, y and x.
        stride: Has no effect, as in spconv: the stride is always 1.
        padding: Has no effect, as in spconv: the window is always centred.
    """

    _axes = 3
    subm = True


class _InverseConvolution(SparseConvolution):
    """An inverse layer takes no stride, padding or dilation, because those are its partner's."""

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
    """A transposed convolution over y and x that undoes a downsampling, as in the decoder of a U-Net.

    Its partner is the earlier strided or pooling layer with the same `indice_key`. It takes features
    `[rows, in_channels]` at the sites that the partner produced. It returns `[the partner's input rows, out_channels]`,
    on the partner's input grid and in that input's order.

    The arguments that are not listed here are described under `SparseConvolution`.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The partner's kernel size: one integer, or y and x.
        indice_key: The partner's `indice_key`.
        bias: Whether to add a learnt bias at the active sites.
    """

    _axes = 2


class SparseInverseConv3d(_InverseConvolution):
    """A transposed convolution over z, y and x that undoes a downsampling, as in the decoder of a U-Net.

    Its partner is the earlier strided or pooling layer with the same `indice_key`. It takes features
    `[rows, in_channels]` at the sites that the partner produced. It returns `[the partner's input rows, out_channels]`,
    on the partner's input grid and in that input's order.

    The arguments that are not listed here are described under `SparseConvolution`.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The partner's kernel size: one integer, or z, y and x.
        indice_key: The partner's `indice_key`.
        bias: Whether to add a learnt bias at the active sites.
    """

    _axes = 3


class _TransposedConvolution(SparseConvolution):
    """A transposed layer spreads each input over its window, so its table is a regular one read backwards."""

    transposed = True

    def _indice_pair(self, source: Coordinates) -> IndicePair:
        target, neighbours = source.transposed(self._window)
        return IndicePair(source, target, self._window, neighbours)


class SparseConvTranspose3d(_TransposedConvolution):
    """A transposed convolution over z, y and x, which usually has a stride and upsamples.

    Unlike an inverse layer it needs no partner: every cell that an input's window covers becomes active. The output
    grid is that of `torch.nn.ConvTranspose3d`, and the rows are sorted by batch, z, y and x.

    The arguments are described under `SparseConvolution`. The padding is cut from both ends of the output.
    """

    _axes = 3


class SparseConvTranspose2d(_TransposedConvolution):
    """`SparseConvTranspose3d` over y and x."""

    _axes = 2


class SparseConvTranspose1d(_TransposedConvolution):
    """`SparseConvTranspose3d` over one axis."""

    _axes = 1


class SparseConv1d(SparseConvolution):
    """`SparseConv2d` over one axis."""

    _axes = 1


class SubMConv1d(SparseConvolution):
    """`SubMConv2d` over one axis."""

    _axes = 1
    subm = True


class SparseInverseConv1d(_InverseConvolution):
    """`SparseInverseConv2d` over one axis."""

    _axes = 1
