"""OpenPCDet's path to `VFETemplate`."""

from pcdet.compat.modules import VFETemplate

__all__ = ["VFETemplate"]
