"""VirConv's backbone, for scans with virtual points: those that depth completion makes from a camera's image."""

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator
from torch import Tensor, nn

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.backbones_3d.voxel_backbone import (
    STAGE_OUTPUT_KEYS,
    STRIDES,
    StageWidths,
    depth_halving,
    output_layout,
    voxel_tensor,
)
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.layers.blocks import sparse_block
from pcdet.models.layers.grouping import voxel_centres
from pcdet.models.layout import Layout
from pcdet.ops import VoxelGrid

IMAGE_SIZE = (1400, 600)  # pixels; what projects beyond counts as on the border
_Z_PADDINGS = (1, 1, 1, 0)  # of each block's strided layer, as in SECOND's backbone


def pixels(points: Tensor, image_from_lidar: Tensor) -> Tensor:
    """Project points into the image.

    Args:
        points: `[N, 3]`, in metres.
        image_from_lidar: `[N, 3, 4]`, the projection of each point's frame.

    Returns:
        `[N, 2]` int64: column and row.
    """
    projected = (image_from_lidar[..., :3] * points[:, None]).sum(2) + image_from_lidar[..., 3]
    u, v, depth = projected.unbind(1)
    width, height = IMAGE_SIZE
    column = (u / depth).nan_to_num(0).clamp(0, width - 1)
    row = (v / depth).nan_to_num(0).clamp(0, height - 1)
    return torch.stack([column, row], dim=1).long()


def discard(x: sparse.SparseConvTensor, share: float) -> sparse.SparseConvTensor:
    """Drop that share of a tensor's rows, at random. The others keep their order."""
    count = len(x.features)
    shuffled = torch.rand(count, device=x.features.device).argsort()
    kept = shuffled[: int(count * (1 - share))].sort().values
    return sparse.SparseConvTensor(x.features.index_select(0, kept), x.indices[kept], x.spatial_shape, x.batch_size)


class NoiseResistantBlock(nn.Module):
    """Convolves voxels in space, and then again in the image. Each gives half of the output's channels.

    Depth completion smears an object's edge along the camera's rays. Those voxels are far apart in space, but they are
    neighbours in the image, where a convolution can recognise them as noise.

    Args:
        in_channels: The width of the input.
        out_channels: The width of the output, which is even.
        grid: The voxel grid of the backbone's input.
        stride: The output's stride on that grid. Above 1, the block starts by halving the resolution.
        z_padding: The padding along z of the layer that does so.
    """

    def __init__(self, in_channels: int, out_channels: int, grid: VoxelGrid, stride: int, z_padding: int) -> None:
        super().__init__()
        self.grid = grid
        self.stride = stride
        half = out_channels // 2
        convs: list[sparse.SparseConvolution] = []
        if stride > 1:
            convs.append(sparse.SparseConv3d(in_channels, out_channels, 3, 2, (z_padding, 1, 1), bias=False))
            in_channels = out_channels
        convs.append(sparse.SubMConv3d(in_channels, half, 3, bias=False))
        convs.append(sparse.SubMConv3d(half, half, 3, bias=False))
        self.in_space = sparse.SparseSequential(*map(sparse_block, convs))
        image_convs = [sparse.SubMConv2d(half, half, 3, bias=False) for _ in range(2)]
        self.in_image = sparse.SparseSequential(*map(sparse_block, image_convs))

    def forward(self, x: sparse.SparseConvTensor, image_from_lidar: Tensor) -> sparse.SparseConvTensor:
        """`image_from_lidar` is `[B, 3, 4]`, as in a batch."""
        x = self.in_space(x)
        frames = x.indices[:, 0].long()
        centres = voxel_centres(x, self.grid, self.stride)
        cells = pixels(centres, image_from_lidar[frames]) // self.stride
        sites = torch.cat([frames[:, None], cells], dim=1)
        in_image = self.in_image(sparse.SparseConvTensor(x.features, sites, IMAGE_SIZE, x.batch_size))
        return x.replace_feature(torch.cat([x.features, in_image.features], dim=1))


@register("BACKBONE_3D")
class VirConvL8x(Component):
    """Encodes a scan with virtual points, which are many and noisy (VirConv-L; Wu et al., 2023).

    It has the strides and outputs of VoxelBackBone8x, with a `NoiseResistantBlock` for each stage. In training it drops
    some voxels after each block, as a regulariser. It reads `voxel_features`, `[V, C]`, and `image_from_lidar`.
    """

    class Settings(config.Settings):
        """The keys of VirConvL8x."""

        num_filters: StageWidths = (16, 32, 64, 64)
        """The width of each of the four blocks. Each must be even."""
        out_channels: PositiveInt = 64
        """The width of the output, in each of its slices along z."""
        layer_discard_rate: float = Field(default=0.1, ge=0, lt=1)
        """The share of the voxels that training drops after each block but the last."""
        zeroed_channels: tuple[NonNegativeInt, ...] = (4, 5, 6)
        """The input features that are set to zero, counted from 0. By default they are the colour."""

        @field_validator("num_filters")
        @classmethod
        def _even(cls, widths: StageWidths) -> StageWidths:
            if any(width % 2 for width in widths):
                raise ValueError("each must be even")
            return widths

    needs = ("voxel_features", "image_from_lidar")
    gives = STAGE_OUTPUT_KEYS
    used_channels: Tensor

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(output_layout(layout, settings.num_filters, settings.out_channels, last_pad=0))
        self.settings = settings
        used = torch.tensor([channel not in settings.zeroed_channels for channel in range(layout.channels)])
        self.register_buffer("used_channels", used, persistent=False)

        self.blocks = nn.ModuleList()
        in_channels = layout.channels
        for width, stride, z_padding in zip(settings.num_filters, STRIDES.values(), _Z_PADDINGS, strict=True):
            self.blocks.append(NoiseResistantBlock(in_channels, width, layout.grid, stride, z_padding))
            in_channels = width
        self.conv_out = depth_halving(in_channels, settings.out_channels, z_padding=0)

    def forward(self, batch: Batch) -> Batch:
        if "image_from_lidar" not in batch:
            problem = "VirConvL8x needs each frame's camera, and a scan alone has none"
            raise ConfigError(problem, fix="give the scene its `cameras`")
        x = voxel_tensor(batch, self.layout)
        x = x.replace_feature(x.features * self.used_channels)
        discard_rate = self.settings.layer_discard_rate
        stages = {}
        for name, block in zip(STRIDES, self.blocks, strict=True):
            x = block(x, batch["image_from_lidar"])
            if self.training and discard_rate and block is not self.blocks[-1]:
                x = discard(x, discard_rate)
            stages[name] = x
        batch["encoded_spconv_tensor"] = self.conv_out(x)
        batch["encoded_spconv_tensor_stride"] = self.layout.stride
        batch["multi_scale_3d_features"] = stages
        batch["multi_scale_3d_strides"] = dict(STRIDES)
        return batch
