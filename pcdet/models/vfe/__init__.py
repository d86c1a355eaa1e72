"""Voxel encoders: from a voxel's points to one row of features."""

from pcdet.models.vfe import mean, pillars  # noqa: F401
