"""One scale of MSMDFusion's sparse encoder: its gated modality-aware convolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcdet import sparse
from pcdet.models.fusion.camera_voxels import CameraVoxels
from pcdet.models.fusion.partners import PartnerSearch, find_partners
from pcdet.models.layers.blocks import sparse_block, submanifold_unit
from pcdet.ops.neighbours import group_valid_rows
from pcdet.ops.window import encode_keys

_NO_PARTNER = 0.5  # the release draws these features from [0, 1) at every call, in testing too


class GatedScale(nn.Module):
    """Joins a scale's LiDAR voxels and camera voxels. The LiDAR's features decide how much of the cameras' gets in.

    | A site of | gets the LiDAR channels | and the camera channels |
    |---|---|---|
    | the LiDAR alone | convolved among such sites | zeros |
    | both | as they are | gated by those |
    | the cameras alone | zeros | gated by a near LiDAR site's |

    A residual unit then runs over all sites, the finer scale's result is added, and `downscale` leads to the next.

    Args:
        lidar_channels: The width of the LiDAR's features.
        camera_channels: The width of the cameras'.
        downscale: The strided convolution, from the sum of both widths.
        search: How a camera site finds its LiDAR site.
    """

    def __init__(
        self, lidar_channels: int, camera_channels: int, downscale: sparse.SparseConv3d, search: PartnerSearch
    ) -> None:
        super().__init__()
        self.search = search
        self.lidar_conv = submanifold_unit(3, lidar_channels, residual=False, bias=False)
        self.gate = nn.Sequential(nn.Linear(lidar_channels, camera_channels), nn.ReLU())
        self.cross_gate = nn.Sequential(nn.Linear(lidar_channels, camera_channels), nn.ReLU())
        self.aggregation = submanifold_unit(3, lidar_channels + camera_channels, residual=True, bias=False)
        self.downscale = sparse_block(downscale)

    def forward(
        self, lidar: sparse.SparseConvTensor, camera: CameraVoxels, finer: sparse.SparseConvTensor | None
    ) -> sparse.SparseConvTensor:
        """`lidar`, `camera` and the previous scale's result `finer` lie on one grid. The result lies on the next."""
        x = self.aggregation(self._gated(lidar, camera))
        if finer is not None:
            x = sparse.union(x, finer)
        return self.downscale(x)

    def _gated(self, lidar: sparse.SparseConvTensor, camera: CameraVoxels) -> sparse.SparseConvTensor:
        """The three groups of sites, one after the other."""
        shape = lidar.spatial_shape
        sites = lidar.indices.long()
        lidar_alone, lidar_shared, camera_alone, camera_shared = _groups(sites, camera.indices, shape)
        lidar_width = lidar.features.shape[1]
        camera_width = camera.features.shape[1]

        alone = sparse.SparseConvTensor(lidar.features[lidar_alone], sites[lidar_alone], shape, lidar.batch_size)
        of_lidar = functional.pad(self.lidar_conv(alone).features, (0, camera_width))

        shared = lidar.features[lidar_shared]
        of_both = torch.cat([shared, self.gate(shared) * camera.features[camera_shared]], dim=1)

        partners = find_partners(camera.indices[camera_alone], sites, lidar.batch_size, self.search)
        of_partners = group_valid_rows(lidar.features, partners).where(partners[:, None] >= 0, _NO_PARTNER)
        of_cameras = functional.pad(self.cross_gate(of_partners) * camera.features[camera_alone], (lidar_width, 0))

        indices = torch.cat([sites[lidar_alone], sites[lidar_shared], camera.indices[camera_alone]])
        joined = sparse.SparseConvTensor(torch.cat([of_lidar, of_both, of_cameras]), indices, shape, lidar.batch_size)
        return joined.coalesce()  # sorted once, and not by each layer


def _groups(lidar_sites: Tensor, camera_sites: Tensor, shape: list[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Match two sets of sites `[N, 4]`, with one host read.

    Returns:
        The LiDAR's rows that are alone and those that are shared, then the same for the cameras. The rows that are
        alone keep their order, and the shared ones come in pairs.
    """
    lidar_keys = _keys(lidar_sites, shape)
    camera_keys = _keys(camera_sites, shape)
    sorted_keys, order = lidar_keys.sort()
    places = torch.searchsorted(sorted_keys, camera_keys)
    is_shared = functional.pad(sorted_keys, (0, 1), value=-1)[places] == camera_keys
    shared_count = int(is_shared.sum())

    by_group = is_shared.int().argsort(stable=True)
    camera_alone, camera_shared = by_group.tensor_split([len(camera_keys) - shared_count])
    lidar_shared = order[places[camera_shared]]
    is_taken = torch.zeros_like(lidar_keys).index_fill_(0, lidar_shared, 1)
    lidar_alone = is_taken.argsort(stable=True)[: len(lidar_keys) - len(lidar_shared)]
    return lidar_alone, lidar_shared, camera_alone, camera_shared


def _keys(sites: Tensor, shape: list[int]) -> Tensor:
    frame, z, y, x = sites.unbind(1)
    return encode_keys(frame, z, y, x, tuple(shape))
