"""OpenPCDet's path to the voxel encoders' registry."""

from pcdet.models.component import REGISTRIES
from pcdet.models.foreign import VFETemplate as VFETemplate

__all__ = REGISTRIES["VFE"].classes  # type: ignore[misc]
