"""OpenPCDet's path to the PFE registry."""

from pcdet.models.component import REGISTRIES

__all__ = REGISTRIES["PFE"].classes  # type: ignore[misc]
