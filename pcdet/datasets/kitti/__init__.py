"""The KITTI 3D object benchmark, and data in its layout."""

from pcdet.datasets.kitti.source import KittiSource

__all__ = ["KittiSource"]
