"""OpenPCDet's import path for `pcdet.compat.box_utils`."""

from pcdet.compat.box_utils import (
    boxes3d_kitti_camera_to_imageboxes,
    boxes3d_kitti_camera_to_lidar,
    boxes3d_lidar_to_kitti_camera,
    boxes3d_to_corners3d_kitti_camera,
    boxes_to_corners_3d,
    enlarge_box3d,
    remove_points_in_boxes3d,
)

__all__ = [
    "boxes3d_kitti_camera_to_imageboxes",
    "boxes3d_kitti_camera_to_lidar",
    "boxes3d_lidar_to_kitti_camera",
    "boxes3d_to_corners3d_kitti_camera",
    "boxes_to_corners_3d",
    "enlarge_box3d",
    "remove_points_in_boxes3d",
]
