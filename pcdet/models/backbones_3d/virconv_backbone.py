from functools import partial

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator
from torch import Tensor, nn

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.backbones_3d.voxel_backbone import STRIDES, Widths, output_depth, stage_layouts, voxel_tensor
from pcdet.models.batch import Batch
from pcdet.models.component import Component, Layout, register
from pcdet.models.layers.blocks import sparse_block
from pcdet.models.layers.grouping import voxel_centres
from pcdet.ops import VoxelGrid

IMAGE_SIZE = (1400, 600)  # pixels; what projects beyond counts as on the border


def pixels(points: Tensor, image_from_lidar: Tensor) -> Tensor:
    """`points: [N, 3]` through their own `image_from_lidar: [N, 3, 4]` -> int64 `[N, 2]`: column, row."""
    u, v, depth = ((image_from_lidar[..., :3] * points[:, None]).sum(2) + image_from_lidar[..., 3]).unbind(1)
    places = zip((u / depth, v / depth), IMAGE_SIZE, strict=True)
    return torch.stack([own.nan_to_num(0).clamp(0, size - 1) for own, size in places], dim=1).long()


def discard(x: sparse.SparseConvTensor, share: float) -> sparse.SparseConvTensor:
    """Drops that share of the rows, at random."""
    count, device = len(x.features), x.features.device
    kept = torch.rand(count, device=device).argsort()[: int(count * (1 - share))].sort().values
    return sparse.SparseConvTensor(x.features.index_select(0, kept), x.indices[kept], x.spatial_shape, x.batch_size)


class NoiseResistantBlock(nn.Module):
    """Half of its output is convolved again in the image, where a smeared edge's voxels are neighbours."""

    def __init__(self, c_in: int, width: int, grid: VoxelGrid, stride: int, z_padding: int) -> None:
        super().__init__()
        self.grid, self.stride, half = grid, stride, width // 2
        down = [sparse.SparseConv3d(c_in, width, 3, 2, (z_padding, 1, 1), bias=False)] if stride > 1 else []
        in_space = (sparse.SubMConv3d(c, half, 3, bias=False) for c in (width if down else c_in, half))
        self.in_space = sparse.SparseSequential(*map(sparse_block, (*down, *in_space)))
        self.in_image = sparse.SparseSequential(
            *(sparse_block(sparse.SubMConv2d(half, half, 3, bias=False)) for _ in range(2))
        )

    def forward(self, x: sparse.SparseConvTensor, image_from_lidar: Tensor) -> sparse.SparseConvTensor:
        x = self.in_space(x)
        frames = x.indices[:, 0].long()
        cells = pixels(voxel_centres(x, self.grid, self.stride), image_from_lidar[frames]) // self.stride
        flat = sparse.SparseConvTensor(x.features, torch.cat([frames[:, None], cells], 1), IMAGE_SIZE, x.batch_size)
        return x.replace_feature(torch.cat([x.features, self.in_image(flat).features], dim=1))


@register("BACKBONE_3D")
class VirConvL8x(Component):
    """Wu et al., 2023: for a scan with virtual points, of which there are many, and whose edges are noisy."""

    class Settings(config.Settings):
        num_filters: Widths = (16, 32, 64, 64)
        out_channels: PositiveInt = 64
        layer_discard_rate: float = Field(default=0.1, ge=0, lt=1)  # in training, after each block but the last
        zeroed_channels: tuple[NonNegativeInt, ...] = (4, 5, 6)  # the colour

        @field_validator("num_filters")
        @classmethod
        def _even(cls, widths: Widths) -> Widths:
            if any(width % 2 for width in widths):
                raise ValueError("each must be even")
            return widths

    used_channels: Tensor

    def __init__(self, settings: Settings, layout: Layout) -> None:
        widths, depth_for = settings.num_filters, partial(output_depth, last_pad=0)
        shapes = {"stride": 8, "multiple": 8, "depth_for": depth_for, "stages": stage_layouts(widths)}
        super().__init__(layout.replace(channels=settings.out_channels, **shapes))
        self.settings = settings
        used = torch.tensor([channel not in settings.zeroed_channels for channel in range(layout.channels)])
        self.register_buffer("used_channels", used, persistent=False)
        rows = zip((layout.channels, *widths), widths, STRIDES.values(), (1, 1, 1, 0), strict=False)
        self.blocks = nn.ModuleList(NoiseResistantBlock(a, b, layout.grid, stride, pad) for a, b, stride, pad in rows)
        self.conv_out = sparse_block(
            sparse.SparseConv3d(widths[-1], settings.out_channels, (3, 1, 1), (2, 1, 1), bias=False)
        )

    def forward(self, batch: Batch) -> Batch:
        if "image_from_lidar" not in batch:
            problem = "VirConvL8x needs each frame's camera, and a scan alone has none"
            raise ConfigError(problem, fix="put the frames in KITTI's layout, and run `pcdet test`")
        x, stages = voxel_tensor(batch, self.layout), {}
        x = x.replace_feature(x.features * self.used_channels)
        for name, block in zip(STRIDES, self.blocks, strict=True):
            x = block(x, batch["image_from_lidar"])
            if self.training and self.settings.layer_discard_rate and block is not self.blocks[-1]:
                x = discard(x, self.settings.layer_discard_rate)
            stages[name] = x
        batch["encoded_spconv_tensor"], batch["encoded_spconv_tensor_stride"] = self.conv_out(x), self.layout.stride
        batch["multi_scale_3d_features"], batch["multi_scale_3d_strides"] = stages, dict(STRIDES)
        return batch
