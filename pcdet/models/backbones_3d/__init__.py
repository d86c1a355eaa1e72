"""Sparse backbones."""

from pcdet.models.backbones_3d import pillar_backbone, voxel_backbone  # noqa: F401
