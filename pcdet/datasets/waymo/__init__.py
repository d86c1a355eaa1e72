"""The Waymo Open Dataset, from its TFRecords, its Parquet tables, or the files that OpenPCDet made of them."""

from pcdet.datasets.waymo.source import WaymoSource

__all__ = ["WaymoSource"]
