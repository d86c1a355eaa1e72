"""MSMDFusion's fuser: a second sparse encoder over LiDAR and camera voxels, and the join of both bird's-eye maps."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from pcdet import sparse
from pcdet.config import settings as config
from pcdet.errors import ConfigError
from pcdet.models.backbones_3d.voxel_backbone import STRIDES, depth_after
from pcdet.models.batch import Batch
from pcdet.models.component import Component, register
from pcdet.models.fusion.camera_voxels import CameraVoxels, voxelize_with_gradient
from pcdet.models.fusion.gated_conv import GatedScale
from pcdet.models.fusion.partners import PartnerSearch
from pcdet.models.layers.blocks import dense_block
from pcdet.models.layout import Layout
from pcdet.ops import VoxelGrid
from pcdet.ops.transfers import constant

PerScale = tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]
_IMAGE_LEVELS = (0, 0, 1, 2)  # for each scale
_Z_PADDINGS = (1, 1, 0, 0)  # of each scale's strided layer, as in the LiDAR's backbone


class MapFusion(nn.Module):
    """Mixes a bird's-eye map's channels at four ranges, so that features which landed a little off still meet."""

    is_stage = True  # the guard may compute it again in backward

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.conv1x1 = _block(in_channels, width, kernel=1)
        self.conv3x3 = _block(in_channels, width, kernel=3)
        self.dilated_conv3x3_rate6 = _block(in_channels, width, kernel=3, dilation=6)
        self.dilated_conv3x3_rate12 = _block(in_channels, width, kernel=3, dilation=12)
        self.fuse = _block(4 * width, width, kernel=1)

    def forward(self, x: Tensor) -> Tensor:
        """`[B, in_channels, y, x]` -> `[B, width, y, x]`."""
        branches = (self.conv1x1, self.conv3x3, self.dilated_conv3x3_rate6, self.dilated_conv3x3_rate12)
        return self.fuse(torch.cat([branch(x) for branch in branches], dim=1))


@register("FUSER")
class GatedVoxelFuser(Component):
    """Fuses cameras and LiDAR as voxels, at each of the sparse backbone's four scales (MSMDFusion; Jiao et al., 2023).

    At each scale the painted points are voxelised, and a `GatedScale` joins them with the LiDAR's voxels. The last
    scale's result becomes a bird's-eye map, which is mixed with the LiDAR's own. It reads `lifted_features` and
    `multi_scale_3d_features`, and replaces `spatial_features`.
    """

    class Settings(config.Settings):
        """The keys of GatedVoxelFuser. A list has an entry for each scale, and distances are in its cells."""

        out_channels: PositiveInt = 256
        """The width of the output."""
        max_points_per_voxel: PositiveInt = 10
        """A camera voxel is the mean of its first so many points."""
        max_number_of_voxels: tuple[PositiveInt, PositiveInt] = (120_000, 160_000)
        """The most camera voxels in a frame, in training and in evaluation."""
        position_scale: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (13.5, 13.5, 2)
        """What a camera voxel's mean x, y and z are divided by, in metres."""
        num_centres: PositiveInt = 2048
        """The most camera-only sites of a frame that search for a LiDAR partner. The others take a near one's."""
        reach: PerScale = (13.3, 6.6, 3.3, 1.6)
        """A partner is nearer than this."""
        radius: PerScale = (6, 3, 2, 1)
        """A site that has searched hands its partner on to those that are nearer than this."""
        slots: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (200, 100, 50, 25)
        """The most sites that it hands it on to."""

    needs = ("lifted_features", "lifted_points", "multi_scale_3d_features", "spatial_features")
    gives = ("spatial_features",)

    def __init__(self, settings: Settings, layout: Layout) -> None:
        super().__init__(layout.replace(channels=settings.out_channels))
        self.settings = settings
        if layout.stride != max(STRIDES.values()):
            raise ConfigError("GatedVoxelFuser needs a map of stride 8", fix="use VoxelResBackBone8x")
        camera_width = layout.of("lifted_features").image_levels[0].channels
        lidar_widths = [layout.stage(name, "MODEL.FUSER").channels for name in STRIDES]
        widths = [width + camera_width for width in lidar_widths]

        for scale, z_padding in enumerate(_Z_PADDINGS):
            if scale + 1 < len(widths):
                downscale = sparse.SparseConv3d(widths[scale], widths[scale + 1], 3, 2, (z_padding, 1, 1), bias=False)
            else:
                downscale = sparse.SparseConv3d(widths[scale], widths[scale], (3, 1, 1), (2, 1, 1), bias=False)
            search = PartnerSearch(
                settings.num_centres, settings.reach[scale], settings.radius[scale], settings.slots[scale]
            )
            self.add_module(f"scale_{scale + 1}", GatedScale(lidar_widths[scale], camera_width, downscale, search))

        depth = depth_after(layout.grid.cells[2], _Z_PADDINGS)
        self.bev_fusion = MapFusion(layout.of("spatial_features").channels + depth * widths[-1], settings.out_channels)

    def forward(self, batch: Batch) -> Batch:
        x = None
        for scale, name in enumerate(STRIDES):
            lidar = batch["multi_scale_3d_features"][name]
            x = self.get_submodule(f"scale_{scale + 1}")(lidar, self._camera_voxels(batch, scale, lidar), x)
        assert x is not None
        maps = torch.cat([batch["spatial_features"], x.dense().flatten(1, 2)], dim=1)
        batch["spatial_features"] = self.bev_fusion(maps)
        return batch

    def _camera_voxels(self, batch: Batch, scale: int, lidar: sparse.SparseConvTensor) -> CameraVoxels:
        settings = self.settings
        finest = self.layout.grid
        grid = VoxelGrid(finest.point_range, tuple(size * 2**scale for size in finest.voxel_size))
        in_training, in_evaluation = settings.max_number_of_voxels
        caps = (settings.max_points_per_voxel, in_training if self.training else in_evaluation)
        painted = batch["lifted_features"][_IMAGE_LEVELS[scale]]
        shape = tuple(lidar.spatial_shape)
        voxels = voxelize_with_gradient(batch["lifted_points"], painted, grid, shape, caps, lidar.batch_size)

        divisors = [*settings.position_scale, *[1] * (painted.shape[1] - 3)]
        return voxels._replace(features=voxels.features / constant(divisors, like=painted))


def _block(in_channels: int, out_channels: int, kernel: int, dilation: int = 1) -> nn.Sequential:
    padding = dilation * (kernel // 2)
    conv = nn.Conv2d(in_channels, out_channels, kernel, padding=padding, dilation=dilation, bias=False)
    return nn.Sequential(*dense_block(conv))
