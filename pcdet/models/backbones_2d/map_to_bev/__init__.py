"""OpenPCDet's path to the MAP_TO_BEV registry."""

from pcdet.models.slots import REGISTRIES

__all__ = REGISTRIES["MAP_TO_BEV"].classes  # type: ignore[misc]
