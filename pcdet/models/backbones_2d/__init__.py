"""The BACKBONE_2D slot: dense convolutions on the bird's-eye map."""

from pcdet.models.backbones_2d import bev_backbone  # noqa: F401
from pcdet.models.slots import REGISTRIES

__all__ = REGISTRIES["BACKBONE_2D"].classes  # type: ignore[misc]  # a dict, as in OpenPCDet
