from typing import Literal

import torch
from pydantic import Field, PositiveInt

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.backbones_3d.voxel_backbone import voxel_tensor
from pcdet.models.batch import Batch
from pcdet.models.component import Component, Layout, register
from pcdet.models.layers.blocks import HEAD_NORM, sparse_block, sparse_stage, submanifold_unit

Kernel = Literal[3, 5, 7]


@register("BACKBONE_3D")
class VoxelResBackBone8xVoxelNeXt(Component):
    """Six residual stages. The last three are summed into one sparse bird's-eye map at stride 8."""

    class Settings(config.Settings):
        channels: tuple[PositiveInt, ...] = Field(default=(16, 32, 64, 128, 128), min_length=5, max_length=5)
        spconv_kernel_sizes: tuple[Kernel, Kernel, Kernel, Kernel] = (3, 3, 3, 3)  # of the strided layers
        out_channel: PositiveInt = 128

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout.replace(channels=settings.out_channel, stride=8, multiple=8))
        (c1, c2, c3, c4, c5), (k2, k3, k4, k5) = settings.channels, settings.spconv_kernel_sizes
        if c4 != c5:
            raise ConfigError("MODEL.BACKBONE_3D.CHANNELS ends in two widths that are summed", fix="make them equal")

        def stage(c_in: int, c_out: int, kernel: int) -> sparse.SparseSequential:
            return sparse_stage(sparse.SparseConv3d(c_in, c_out, kernel, 2, kernel // 2, bias=False), True, bias=True)

        self.conv_input = sparse_block(sparse.SubMConv3d(layout.channels, c1, 3, bias=False))
        self.conv1 = sparse.SparseSequential(*(submanifold_unit(3, c1, residual=True, bias=True) for _ in range(2)))
        self.conv2, self.conv3, self.conv4 = stage(c1, c2, k2), stage(c2, c3, k3), stage(c3, c4, k4)
        self.conv5, self.conv6 = stage(c4, c5, k5), stage(c5, c5, k5)
        self.conv_out = sparse_block(sparse.SparseConv2d(c4, settings.out_channel, 3, padding=1, bias=False))
        self.shared_conv = sparse_block(sparse.SubMConv2d(settings.out_channel, settings.out_channel, 3), HEAD_NORM)

    def forward(self, batch: Batch) -> Batch:
        fine = self.conv4(self.conv3(self.conv2(self.conv1(self.conv_input(voxel_tensor(batch, self.layout))))))
        middle = self.conv5(fine)
        levels = {1: fine, 2: middle, 4: self.conv6(middle)}
        sites = [torch.cat([x.indices[:, :1], x.indices[:, 2:] * scale], dim=1) for scale, x in levels.items()]
        features = torch.cat([x.features for x in levels.values()])
        summed = sparse.SparseConvTensor(features, torch.cat(sites), fine.spatial_shape[1:], fine.batch_size).coalesce()
        batch["encoded_spconv_tensor"] = self.shared_conv(self.conv_out(summed))
        batch["encoded_spconv_tensor_stride"] = self.layout.stride
        return batch
