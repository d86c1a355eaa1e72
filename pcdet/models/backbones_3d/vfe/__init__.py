"""OpenPCDet's path to the voxel encoders' registry."""

from pcdet.compat.modules import VFETemplate as VFETemplate
from pcdet.models.slots import REGISTRIES

__all__ = REGISTRIES["VFE"].classes  # type: ignore[misc]
