"""Metrics, and the benchmarks that apply them to a data set.

A metric takes arrays and gives numbers. A benchmark is a registered `Scorer`, which applies a metric to a split and
writes the files that its server takes. Each benchmark has a folder here. `evaluator` runs a detector over a split, and
hands the detections to the scorer that the data set names.

Importing this package loads neither the models nor the data sets.
"""

from pcdet.evaluation.kitti.metric import evaluate_kitti
from pcdet.evaluation.kitti.report import KittiReport
from pcdet.evaluation.lidar.metric import evaluate_lidar
from pcdet.evaluation.lidar.report import LidarReport
from pcdet.evaluation.lidar.settings import LidarMetric
from pcdet.evaluation.scorer import Scorer, Scores, register_benchmark
from pcdet.io.kitti_labels import KittiObjects, read_objects
from pcdet.structures.boxes import FrameBoxes

__all__ = [
    "FrameBoxes",
    "KittiObjects",
    "KittiReport",
    "LidarMetric",
    "LidarReport",
    "Scorer",
    "Scores",
    "evaluate_kitti",
    "evaluate_lidar",
    "read_objects",
    "register_benchmark",
]
