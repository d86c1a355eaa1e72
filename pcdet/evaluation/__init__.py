"""Metrics: arrays in, numbers out."""

from pcdet.evaluation.kitti.metric import KittiReport, evaluate_kitti
from pcdet.evaluation.lidar.metric import LidarMetric, LidarReport, evaluate_lidar
from pcdet.io.kitti_labels import KittiObjects, read_objects
from pcdet.structures.boxes import FrameBoxes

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
