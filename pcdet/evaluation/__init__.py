"""Metrics: arrays in, numbers out."""

from pcdet.evaluation.kitti import KittiReport, evaluate_kitti
from pcdet.io.kitti_labels import KittiObjects, read_objects

__all__ = ["KittiObjects", "KittiReport", "evaluate_kitti", "read_objects"]
