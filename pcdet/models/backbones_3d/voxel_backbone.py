from functools import partial
from typing import ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layers.blocks import sparse_block, sparse_stage, submanifold_unit
from pcdet.models.layout import Layout, Stage

Widths = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
STRIDES = {"x_conv1": 1, "x_conv2": 2, "x_conv3": 4, "x_conv4": 8}


class PlainSettings(config.Settings):
    num_filters: Widths = (16, 32, 64, 64)
    out_channels: PositiveInt = 128
    last_pad: NonNegativeInt = Field(default=0, alias="last_pad")  # along z


class ResidualSettings(PlainSettings):
    num_filters: Widths = (16, 32, 64, 128)
    use_bias: bool = True


@register("BACKBONE_3D")
class VoxelBackBone8x(Component):
    """SECOND's encoder: four submanifold stages, each later one at half the resolution, then a cut in depth."""

    Settings: ClassVar[type[PlainSettings]] = PlainSettings

    def __init__(self, settings: PlainSettings, layout: Layout) -> None:
        depth_for = partial(output_depth, last_pad=settings.last_pad)
        shapes = {"stride": 8, "multiple": 8, "depth_for": depth_for, "stages": stage_layouts(settings.num_filters)}
        super().__init__(layout.replace(channels=settings.out_channels, **shapes))
        residual, bias = isinstance(settings, ResidualSettings), getattr(settings, "use_bias", False)

        def stage(c_in: int, c_out: int, z_padding: int) -> sparse.SparseSequential:
            down = sparse.SparseConv3d(c_in, c_out, 3, stride=2, padding=(z_padding, 1, 1), bias=False)
            return sparse_stage(down, residual, bias)

        c1, c2, c3, c4 = settings.num_filters
        self.conv_input = sparse_block(sparse.SubMConv3d(layout.channels, c1, 3, bias=False))
        self.conv1 = sparse.SparseSequential(*(submanifold_unit(3, c1, residual, bias) for _ in range(1 + residual)))
        self.conv2 = stage(c1, c2, z_padding=1)
        self.conv3 = stage(c2, c3, z_padding=1)
        self.conv4 = stage(c3, c4, z_padding=0)
        padding = (settings.last_pad, 0, 0)
        self.conv_out = sparse_block(
            sparse.SparseConv3d(c4, settings.out_channels, (3, 1, 1), (2, 1, 1), padding, bias=False)
        )

    def forward(self, batch: Batch) -> Batch:
        x, stages = self.conv_input(voxel_tensor(batch, self.layout)), {}
        for name in STRIDES:
            x = stages[name] = self.get_submodule(name.removeprefix("x_"))(x)
        batch["encoded_spconv_tensor"] = self.conv_out(x)
        batch["encoded_spconv_tensor_stride"] = self.layout.stride
        batch["multi_scale_3d_features"] = stages
        batch["multi_scale_3d_strides"] = dict(STRIDES)
        return batch


@register("BACKBONE_3D")
class VoxelResBackBone8x(VoxelBackBone8x):
    """With residual units, as in CenterPoint."""

    Settings = ResidualSettings


def stage_layouts(widths: Widths) -> dict[str, Stage]:
    return {name: Stage(width, stride) for width, (name, stride) in zip(widths, STRIDES.items(), strict=True)}


def sparse_shape(layout: Layout) -> list[int]:
    """With OpenPCDet's extra slice along z, on which its checkpoints depend."""
    nx, ny, nz = layout.grid.cells
    return [nz + 1, ny, nx]


def voxel_tensor(batch: Batch, layout: Layout) -> sparse.SparseConvTensor:
    features, coords = batch["voxel_features"], batch["voxel_coords"].int()
    return sparse.SparseConvTensor(features, coords, sparse_shape(layout), batch["batch_size"])


def output_depth(cells: int, last_pad: int) -> int:
    """Zero if some layer's kernel does not fit."""
    depth = cells + 1
    for padding in (1, 1, 0, last_pad):
        depth = (depth + 2 * padding - 3) // 2 + 1
        if depth < 1:
            return 0
    return depth
