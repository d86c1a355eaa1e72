"""VoxelNeXt's backbone, which stays sparse all the way to the head."""

from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import Field, PositiveInt

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.backbones_3d.voxel_backbone import voxel_tensor
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layers.blocks import HEAD_NORM, sparse_block, sparse_stage, submanifold_unit
from pcdet.models.layout import Layout

Kernel = Literal[3, 5, 7]


@register("BACKBONE_3D")
class VoxelResBackBone8xVoxelNeXt(Component):
    """Encodes voxels into a sparse bird's-eye map, with no dense layer (VoxelNeXt; Chen et al., 2023).

    Two stages more than usual, at strides 16 and 32, give the wide view that a dense 2D backbone otherwise would. The
    last three stages are summed into one sparse 2D tensor at stride 8. It reads `voxel_features`, `[V, C]`, and gives
    that tensor as `encoded_spconv_tensor`, with OUT_CHANNEL channels.
    """

    class Settings(config.Settings):
        """The keys of VoxelResBackBone8xVoxelNeXt."""

        channels: tuple[PositiveInt, ...] = Field(default=(16, 32, 64, 128, 128), min_length=5, max_length=5)
        """The widths of the first five stages. The sixth has the fifth's, which must also equal the fourth's."""
        spconv_kernel_sizes: tuple[Kernel, Kernel, Kernel, Kernel] = (3, 3, 3, 3)
        """The kernel sizes of the strided layers that start the second to fifth stages. The sixth has the fifth's."""
        out_channel: PositiveInt = 128
        """The width of the output."""

    needs = ("voxel_features",)
    gives = ("encoded_spconv_tensor", "encoded_spconv_tensor_stride")

    def __init__(self, settings: Settings, layout: Layout) -> None:
        out_channels = settings.out_channel
        super().__init__(layout.replace(channels=out_channels, stride=8, multiple=8))
        width1, width2, width3, width4, width5 = settings.channels
        kernel2, kernel3, kernel4, kernel5 = settings.spconv_kernel_sizes
        if width4 != width5:
            raise ConfigError("MODEL.BACKBONE_3D.CHANNELS ends in two widths that are summed", fix="make them equal")

        self.conv_input = sparse_block(sparse.SubMConv3d(layout.channels, width1, 3, bias=False))
        first_units = [submanifold_unit(3, width1, residual=True, bias=True) for _ in range(2)]
        self.conv1 = sparse.SparseSequential(*first_units)
        self.conv2 = _stage(width1, width2, kernel2)
        self.conv3 = _stage(width2, width3, kernel3)
        self.conv4 = _stage(width3, width4, kernel4)
        self.conv5 = _stage(width4, width5, kernel5)
        self.conv6 = _stage(width5, width5, kernel5)
        self.conv_out = sparse_block(sparse.SparseConv2d(width4, out_channels, 3, padding=1, bias=False))
        self.shared_conv = sparse_block(sparse.SubMConv2d(out_channels, out_channels, 3), HEAD_NORM)

    def forward(self, batch: Batch) -> Batch:
        x = voxel_tensor(batch, self.layout)
        for stage in (self.conv_input, self.conv1, self.conv2, self.conv3, self.conv4):
            x = stage(x)
        middle = self.conv5(x)
        coarse = self.conv6(middle)
        summed = _sum_into_map({1: x, 2: middle, 4: coarse})
        batch["encoded_spconv_tensor"] = self.shared_conv(self.conv_out(summed))
        batch["encoded_spconv_tensor_stride"] = self.layout.stride
        return batch


def _stage(in_channels: int, out_channels: int, kernel: int) -> sparse.SparseSequential:
    down = sparse.SparseConv3d(in_channels, out_channels, kernel, stride=2, padding=kernel // 2, bias=False)
    return sparse_stage(down, residual=True, bias=True)


def _sum_into_map(levels: Mapping[int, sparse.SparseConvTensor]) -> sparse.SparseConvTensor:
    """Drop z, and add up all rows that then share a cell. Each level's key is its cells' size in the finest level's."""
    sites = []
    for scale, level in levels.items():
        frames = level.indices[:, :1]
        cells = level.indices[:, 2:] * scale
        sites.append(torch.cat([frames, cells], dim=1))
    features = torch.cat([level.features for level in levels.values()])
    finest = levels[1]
    return sparse.SparseConvTensor(features, torch.cat(sites), finest.spatial_shape[1:], finest.batch_size).coalesce()
