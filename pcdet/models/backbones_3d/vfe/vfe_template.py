"""OpenPCDet's path to `VFETemplate`."""

from pcdet.models.foreign import VFETemplate

__all__ = ["VFETemplate"]
