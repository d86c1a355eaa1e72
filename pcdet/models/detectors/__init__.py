"""OpenPCDet's path to the detectors' registry. Only `build_network` reads it."""

from pcdet.compat.network import DETECTORS

__all__ = DETECTORS  # type: ignore[misc]
