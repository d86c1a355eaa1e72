"""OpenPCDet's path to the PFE registry."""

from pcdet.models.slots import REGISTRIES

__all__ = REGISTRIES["PFE"].classes  # type: ignore[misc]
