"""The BACKBONE_3D slot: sparse convolutions or attention on voxels or pillars, and PointNet++ on points."""

from pcdet.models.backbones_3d import (  # noqa: F401
    dsvt_backbone,
    hednet_backbone,
    pillar_backbone,
    pointnet2_backbone,
    pyramid_backbone,
    safdnet_backbone,
    unet_backbone,
    virconv_backbone,
    voxel_backbone,
    voxelnext_backbone,
)
from pcdet.models.slots import REGISTRIES

__all__ = REGISTRIES["BACKBONE_3D"].classes  # type: ignore[misc]  # a dict, as in OpenPCDet
