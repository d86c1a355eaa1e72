"""OpenPCDet's path to the detectors' registry. Only `build_network` reads it."""

from pcdet.models.network import DETECTORS

__all__ = DETECTORS  # type: ignore[misc]
