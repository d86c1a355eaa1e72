"""VoxelNeXt's backbones, on voxels and on pillars, which stay sparse all the way to the head."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from pydantic import Field, PositiveInt

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.backbones_3d.pillar_backbone import pillar_tensor
from pcdet.models.backbones_3d.voxel_backbone import voxel_tensor
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layers.blocks import HEAD_NORM, sparse_block, sparse_stage, submanifold_unit
from pcdet.models.layout import Layout

Kernel = Literal[3, 5, 7]


class _KernelSettings(config.Settings):
    spconv_kernel_sizes: tuple[Kernel, Kernel, Kernel, Kernel] = (3, 3, 3, 3)
    """The kernel sizes of the strided layers that start the second to fifth stages. The sixth has the fifth's."""


class VoxelNeXtBackbone(Component):
    """Six sparse stages, whose last three are summed into one sparse 2D tensor at stride 8. A subclass starts it."""

    gives = ("encoded_spconv_tensor", "encoded_spconv_tensor_stride")

    def add_stages(self, axes: int, widths: Sequence[int], units: Sequence[int], kernels: Sequence[int]) -> None:
        """Build the stages and the last layers, from the widths and units of the first five stages."""
        conv_type = sparse.SparseConv3d if axes == 3 else sparse.SparseConv2d

        def stage(number: int, in_channels: int) -> sparse.SparseSequential:
            kernel = kernels[number - 1]
            down = conv_type(in_channels, widths[number], kernel, stride=2, padding=kernel // 2, bias=False)
            return sparse_stage(down, residual=True, bias=True, units=units[number])

        first_units = [submanifold_unit(axes, widths[0], residual=True, bias=True) for _ in range(units[0])]
        self.conv1 = sparse.SparseSequential(*first_units)
        self.conv2 = stage(1, widths[0])
        self.conv3 = stage(2, widths[1])
        self.conv4 = stage(3, widths[2])
        self.conv5 = stage(4, widths[3])
        self.conv6 = stage(4, widths[4])
        out_channels = self.layout.channels
        self.conv_out = sparse_block(sparse.SparseConv2d(widths[3], out_channels, 3, padding=1, bias=False))
        self.shared_conv = sparse_block(sparse.SubMConv2d(out_channels, out_channels, 3), HEAD_NORM)

    def first_input(self, batch: Batch) -> sparse.SparseConvTensor:
        """What the first stage reads."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Batch:
        x = self.first_input(batch)
        for stage in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = stage(x)
        middle = self.conv5(x)
        coarse = self.conv6(middle)
        summed = sum_into_map({1: x, 2: middle, 4: coarse})
        batch["encoded_spconv_tensor"] = self.shared_conv(self.conv_out(summed))
        batch["encoded_spconv_tensor_stride"] = self.layout.stride
        return batch


@register("BACKBONE_3D")
class VoxelResBackBone8xVoxelNeXt(VoxelNeXtBackbone):
    """Encodes voxels into a sparse bird's-eye map, with no dense layer (VoxelNeXt; Chen et al., 2023).

    Two stages more than usual, at strides 16 and 32, give the wide view that a dense 2D backbone otherwise would. The
    last three stages are summed into one sparse 2D tensor at stride 8. It reads `voxel_features`, `[V, C]`, and gives
    that tensor as `encoded_spconv_tensor`, with OUT_CHANNEL channels.
    """

    class Settings(_KernelSettings):
        """The keys of VoxelResBackBone8xVoxelNeXt."""

        channels: tuple[PositiveInt, ...] = Field(default=(16, 32, 64, 128, 128), min_length=5, max_length=5)
        """The widths of the first five stages. The sixth has the fifth's, which must also equal the fourth's."""
        out_channel: PositiveInt = 128
        """The width of the output."""

    needs = ("voxel_features",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout.replace(channels=settings.out_channel, stride=8, multiple=8))
        if settings.channels[3] != settings.channels[4]:
            raise ConfigError("MODEL.BACKBONE_3D.CHANNELS ends in two widths that are summed", fix="make them equal")
        self.conv_input = sparse_block(sparse.SubMConv3d(layout.channels, settings.channels[0], 3, bias=False))
        self.add_stages(3, settings.channels, (2, 2, 2, 2, 2), settings.spconv_kernel_sizes)

    def first_input(self, batch: Batch) -> sparse.SparseConvTensor:
        return self.conv_input(voxel_tensor(batch, self.layout))


@register("BACKBONE_3D")
class VoxelResBackBone8xVoxelNeXt2D(VoxelNeXtBackbone):
    """VoxelNeXt's backbone on pillars, with the units of ResNet-34.

    It reads `pillar_features`, `[V, C]`, and gives `encoded_spconv_tensor`, with two axes and 256 channels.
    """

    class Settings(_KernelSettings):
        """The keys of VoxelResBackBone8xVoxelNeXt2D."""

    needs = ("pillar_features", "pillar_coords")

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout.replace(channels=256, stride=8, multiple=8))
        self.add_stages(2, (layout.channels, 64, 128, 256, 256), (3, 4, 6, 3, 3), settings.spconv_kernel_sizes)

    def first_input(self, batch: Batch) -> sparse.SparseConvTensor:
        return pillar_tensor(batch, self.layout)


def sum_into_map(levels: Mapping[int, sparse.SparseConvTensor]) -> sparse.SparseConvTensor:
    """Drop z, and add up all rows that then share a cell. Each level's key is its cells' size in the finest level's."""
    sites = []
    for scale, level in levels.items():
        frames = level.indices[:, :1]
        cells = level.indices[:, -2:] * scale
        sites.append(torch.cat([frames, cells], dim=1))
    features = torch.cat([level.features for level in levels.values()])
    finest = levels[1]
    return sparse.SparseConvTensor(features, torch.cat(sites), finest.spatial_shape[-2:], finest.batch_size).coalesce()
