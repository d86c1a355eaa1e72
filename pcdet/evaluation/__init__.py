"""Metrics: arrays in, numbers out."""

from pcdet.evaluation.kitti import KittiReport, evaluate_kitti

__all__ = ["KittiReport", "evaluate_kitti"]
