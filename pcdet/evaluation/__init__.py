"""Metrics: arrays in, numbers out."""

from pcdet.evaluation.kitti import KittiReport, evaluate_kitti
from pcdet.evaluation.lidar import FrameBoxes, LidarMetric, LidarReport, evaluate_lidar
from pcdet.io.kitti_labels import KittiObjects, read_objects

__all__ = [
    "FrameBoxes",
    "KittiObjects",
    "KittiReport",
    "LidarMetric",
    "LidarReport",
    "evaluate_kitti",
    "evaluate_lidar",
    "read_objects",
]
