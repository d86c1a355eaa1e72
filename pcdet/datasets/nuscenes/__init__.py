"""nuScenes, and data in its tables, such as Lyft's."""

from pcdet.datasets.nuscenes.source import NuScenesSource

__all__ = ["NuScenesSource"]
