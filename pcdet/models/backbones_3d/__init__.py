"""Sparse backbones."""

from pcdet.models.backbones_3d import voxel_backbone  # noqa: F401
