"""Boxes are `[N, 7]` in the LiDAR frame. KITTI's camera boxes are x, y, z of the bottom, length, height, width, ry."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pcdet.compat.calibration_kitti import Calibration
from pcdet.compat.common_utils import check_numpy_to_torch, rotate_points_along_z
from pcdet.compat.roiaware_pool3d_utils import points_in_boxes_cpu
from pcdet.structures.geometry import Array, rotate_xy

_AROUND = ((1, 1), (1, -1), (-1, -1), (-1, 1))  # clockwise from the front left


def boxes_to_corners_3d(boxes3d: Any) -> Any:
    """`[N, 8, 3]`: the bottom face, then the top."""
    boxes, was_array = check_numpy_to_torch(boxes3d)
    signs = boxes.new_tensor([(x, y, z) for z, (x, y) in itertools.product((-1, 1), _AROUND)])
    corners = rotate_points_along_z(signs * boxes[:, None, 3:6] / 2, boxes[:, 6]) + boxes[:, None, :3]
    return corners.numpy() if was_array else corners


def enlarge_box3d(boxes3d: Any, extra_width: Sequence[float] = (0, 0, 0)) -> torch.Tensor:
    """A tensor, also for an array."""
    boxes = check_numpy_to_torch(boxes3d)[0].clone()
    boxes[:, 3:6] += boxes.new_tensor(extra_width)
    return boxes


def remove_points_in_boxes3d(points: Any, boxes3d: Any) -> Any:
    return points[points_in_boxes_cpu(points[:, :3], boxes3d).sum(0) == 0]


def boxes3d_kitti_camera_to_lidar(boxes3d_camera: Array, calib: Calibration) -> Array:
    length, height, width, ry = boxes3d_camera[:, 3:7].T
    x, y, bottom = calib.rect_to_lidar(boxes3d_camera[:, :3]).T
    return np.column_stack([x, y, bottom + height / 2, length, width, height, -math.pi / 2 - ry])


def boxes3d_lidar_to_kitti_camera(boxes3d_lidar: Array, calib: Calibration) -> Array:
    x, y, z, length, width, height, heading = boxes3d_lidar[:, :7].T
    bottoms = calib.lidar_to_rect(np.column_stack([x, y, z - height / 2]))
    return np.column_stack([bottoms, length, height, width, -math.pi / 2 - heading])


def boxes3d_to_corners3d_kitti_camera(boxes3d: Array, bottom_center: bool = True) -> Array:
    """`[N, 8, 3]`."""
    levels = (0, -1) if bottom_center else (0.5, -0.5)
    corners = np.array([(x / 2, y, z / 2) for y, (x, z) in itertools.product(levels, _AROUND)]) * boxes3d[:, None, 3:6]
    corners[..., ::2] = rotate_xy(corners[..., ::2], -boxes3d[:, 6:7])
    return (corners + boxes3d[:, None, :3]).astype(np.float32)


def boxes3d_kitti_camera_to_imageboxes(boxes3d: Array, calib: Calibration, image_shape: Any = None) -> Array:
    """`[N, 4]` pixels: left, top, right, bottom. `image_shape` is height, width."""
    pixels = calib.rect_to_img(boxes3d_to_corners3d_kitti_camera(boxes3d).reshape(-1, 3))[0].reshape(-1, 8, 2)
    outlines = np.concatenate([pixels.min(1), pixels.max(1)], axis=1)
    return outlines if image_shape is None else outlines.clip(0, np.tile(np.array(image_shape)[1::-1] - 1, 2))
