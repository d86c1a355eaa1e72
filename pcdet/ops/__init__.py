"""Operators. Each is one function over a plain-torch twin (`reference`), numba (`cpu`) and Triton (`ops_cuda`)."""

from pcdet.ops.backend import use_backend
from pcdet.ops.boxes import boxes_iou_3d, boxes_iou_bev, nms_bev, points_in_boxes
from pcdet.ops.neighbours import ball_query, farthest_points, group_rows
from pcdet.ops.voxels import VoxelGrid, Voxels, voxelize

__all__ = [
    "VoxelGrid",
    "Voxels",
    "ball_query",
    "boxes_iou_3d",
    "boxes_iou_bev",
    "farthest_points",
    "group_rows",
    "nms_bev",
    "points_in_boxes",
    "use_backend",
    "voxelize",
]
