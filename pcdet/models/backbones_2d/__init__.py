"""Dense backbones on the bird's-eye map."""

from pcdet.models.backbones_2d import bev_backbone  # noqa: F401
