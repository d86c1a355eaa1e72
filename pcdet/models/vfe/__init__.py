"""Voxel feature encoders (the VFE slot): from the points of each voxel or pillar to one row of features."""

from pcdet.models.vfe import dynamic_voxels, mean, pillars  # noqa: F401  (they register)
