"""The BACKBONE_3D slot: sparse convolutions on voxels or pillars."""

from pcdet.models.backbones_3d import pillar_backbone, virconv_backbone, voxel_backbone, voxelnext_backbone  # noqa: F401
from pcdet.models.slots import REGISTRIES

__all__ = REGISTRIES["BACKBONE_3D"].classes  # type: ignore[misc]  # a dict, as in OpenPCDet
