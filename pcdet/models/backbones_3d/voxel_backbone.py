"""SECOND's sparse 3D backbone and its residual variant, with what other voxel backbones share with them."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layers.blocks import sparse_block, sparse_stage, submanifold_unit
from pcdet.models.layout import Layout, Stage

StageWidths = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
STRIDES = {"x_conv1": 1, "x_conv2": 2, "x_conv3": 4, "x_conv4": 8}
STAGE_OUTPUT_KEYS = (
    "encoded_spconv_tensor",
    "encoded_spconv_tensor_stride",
    "multi_scale_3d_features",
    "multi_scale_3d_strides",
)


class VoxelBackboneSettings(config.Settings):
    """The keys of VoxelBackBone8x."""

    num_filters: StageWidths = (16, 32, 64, 64)
    """The width of each of the four stages."""
    out_channels: PositiveInt = 128
    """The width of the output, in each of its slices along z."""
    last_pad: NonNegativeInt = Field(default=0, alias="last_pad")
    """The padding of the last layer along z, in cells."""


class ResidualBackboneSettings(VoxelBackboneSettings):
    """The keys of VoxelResBackBone8x."""

    num_filters: StageWidths = (16, 32, 64, 128)
    """The width of each of the four stages."""
    use_bias: bool = True
    """Whether the convolutions in the residual units have a bias."""
    tap_before_units: bool = False
    """Whether `multi_scale_3d_features` holds each stage's voxels before its residual units, for MSMDFusion."""
    frozen: bool = False
    """Whether the weights stay as loaded. BatchNorm trains on the batch's statistics, and keeps its stored ones."""


@register("BACKBONE_3D")
class VoxelBackBone8x(Component):
    """Encodes voxels with sparse 3D convolutions (SECOND; Yan, Mao and Li, 2018).

    Each of four stages keeps its set of voxels with submanifold layers, and each but the first starts by halving the
    resolution. A last layer halves the depth alone. It reads `voxel_features`, `[V, C]`, and gives
    `encoded_spconv_tensor` at stride 8 along x and y, which is 2 cells deep for a grid of 40. The stages' outputs go
    into `multi_scale_3d_features`, for a second stage.
    """

    Settings: ClassVar[type[VoxelBackboneSettings]] = VoxelBackboneSettings
    needs = ("voxel_features",)
    gives: tuple[str, ...] = STAGE_OUTPUT_KEYS
    taps_before_units = False

    def __init__(
        self, settings: VoxelBackboneSettings, layout: Layout, *, residual: bool = False, bias: bool = False
    ) -> None:
        super().__init__(output_layout(layout, settings.num_filters, settings.out_channels, settings.last_pad))

        def stage(in_channels: int, out_channels: int, z_padding: int) -> sparse.SparseSequential:
            down = sparse.SparseConv3d(in_channels, out_channels, 3, stride=2, padding=(z_padding, 1, 1), bias=False)
            return sparse_stage(down, residual, bias)

        width1, width2, width3, width4 = settings.num_filters
        self.conv_input = sparse_block(sparse.SubMConv3d(layout.channels, width1, 3, bias=False))
        first_units = [submanifold_unit(3, width1, residual, bias)]
        if residual:
            first_units.append(submanifold_unit(3, width1, residual, bias))
        self.conv1 = sparse.SparseSequential(*first_units)
        self.conv2 = stage(width1, width2, z_padding=1)
        self.conv3 = stage(width2, width3, z_padding=1)
        self.conv4 = stage(width3, width4, z_padding=0)
        self.conv_out: sparse.SparseSequential | None = depth_halving(width4, settings.out_channels, settings.last_pad)

    def forward(self, batch: Batch) -> Batch:
        x = self.conv_input(voxel_tensor(batch, self.layout))
        stages = {}
        for name, stage in zip(STRIDES, (self.conv1, self.conv2, self.conv3, self.conv4), strict=True):
            if self.taps_before_units:
                stages[name], x = _tapped(stage, x, is_strided=name != "x_conv1")
            else:
                x = stage(x)
                stages[name] = x
        if self.conv_out is not None:
            batch["encoded_spconv_tensor"] = self.conv_out(x)
            batch["encoded_spconv_tensor_stride"] = self.layout.stride
        batch["multi_scale_3d_features"] = stages
        batch["multi_scale_3d_strides"] = dict(STRIDES)
        return batch


@register("BACKBONE_3D")
class VoxelResBackBone8x(VoxelBackBone8x):
    """VoxelBackBone8x with two residual units in each stage, as in CenterPoint (Yin, Zhou and Krähenbühl, 2021)."""

    Settings = ResidualBackboneSettings

    def __init__(self, settings: ResidualBackboneSettings, layout: Layout) -> None:
        super().__init__(settings, layout, residual=True, bias=settings.use_bias)
        self.taps_before_units = settings.tap_before_units
        self.is_frozen = settings.frozen
        if settings.frozen:
            self.requires_grad_(False)
            for layer in self.modules():
                if isinstance(layer, nn.BatchNorm1d):
                    layer.momentum = 0.0


def _tapped(
    stage: sparse.SparseSequential, x: sparse.SparseConvTensor, is_strided: bool
) -> tuple[sparse.SparseConvTensor, sparse.SparseConvTensor]:
    """What a stage's first unit takes, and the stage's output."""
    units = list(stage.children())
    if is_strided:
        x = units.pop(0)(x)
    tap = x
    for unit in units:
        x = unit(x)
    return tap, x


def output_layout(layout: Layout, widths: StageWidths, out_channels: int, last_pad: int) -> Layout:
    """The layout after four stages of these widths and `depth_halving`."""
    stages = {name: Stage(width, STRIDES[name]) for name, width in zip(STRIDES, widths, strict=True)}
    depth_for = partial(depth_after, paddings=(1, 1, 0, last_pad))
    return layout.replace(channels=out_channels, stride=8, multiple=8, depth_for=depth_for, stages=stages)


def depth_halving(in_channels: int, out_channels: int, z_padding: int) -> sparse.SparseSequential:
    """The last block, which is strided along z alone."""
    conv = sparse.SparseConv3d(in_channels, out_channels, (3, 1, 1), (2, 1, 1), (z_padding, 0, 0), bias=False)
    return sparse_block(conv)


def sparse_shape(layout: Layout) -> list[int]:
    """The grid's cells along z, y and x, with OpenPCDet's extra slice along z, on which its checkpoints depend."""
    nx, ny, nz = layout.grid.cells
    return [nz + 1, ny, nx]


def voxel_tensor(batch: Batch, layout: Layout) -> sparse.SparseConvTensor:
    """A batch's voxel features as a sparse tensor."""
    coords = batch["voxel_coords"].int()
    return sparse.SparseConvTensor(batch["voxel_features"], coords, sparse_shape(layout), batch["batch_size"])


def depth_after(cells: int, paddings: Sequence[int]) -> int:
    """The depth of a grid of `cells` after layers that halve it, with these paddings. Zero if a kernel does not fit."""
    depth = cells + 1
    for padding in paddings:
        depth = (depth + 2 * padding - 3) // 2 + 1
        if depth < 1:
            return 0
    return depth
