"""OpenPCDet's helpers for boxes.

A LiDAR box is x, y, z of the centre, length, width, height and heading. A KITTI camera box is x, y, z of the bottom
face's centre, length, height, width and the turn about y, in the rectified camera frame. All are in metres and radians.
"""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from pcdet.compat.calibration_kitti import Calibration
from pcdet.compat.common_utils import ArrayOrTensor, check_numpy_to_torch, rotate_points_along_z
from pcdet.compat.roiaware_pool3d_utils import points_in_boxes_cpu
from pcdet.structures.geometry import Array, rotate_xy

# The corners of a face, as signs along the length and the width: clockwise from the front left.
_FACE_CORNERS = ((1, 1), (1, -1), (-1, -1), (-1, 1))


def boxes_to_corners_3d(boxes3d: ArrayOrTensor) -> ArrayOrTensor:
    """Find the corners of LiDAR boxes.

    Args:
        boxes3d: `[N, 7]` LiDAR boxes.

    Returns:
        `[N, 8, 3]`: the bottom face and then the top, each clockwise from the front left. An array gives float32.
    """
    boxes, _ = check_numpy_to_torch(boxes3d)
    bottom = [(x, y, -1) for x, y in _FACE_CORNERS]
    top = [(x, y, 1) for x, y in _FACE_CORNERS]
    offsets = boxes.new_tensor(bottom + top) * boxes[:, None, 3:6] / 2
    corners = rotate_points_along_z(offsets, boxes[:, 6]) + boxes[:, None, :3]
    if isinstance(boxes3d, np.ndarray):
        return corners.numpy()
    return corners


def enlarge_box3d(boxes3d: Array | Tensor, extra_width: Sequence[float] = (0, 0, 0)) -> Tensor:
    """Grow LiDAR boxes about their centres.

    Args:
        boxes3d: `[N, 7 or more]` LiDAR boxes, which are left as they are.
        extra_width: The metres to add to the length, the width and the height.

    Returns:
        The larger boxes, as a tensor also for an array.
    """
    boxes, _ = check_numpy_to_torch(boxes3d)
    enlarged = boxes.clone()
    enlarged[:, 3:6] += enlarged.new_tensor(extra_width)
    return enlarged


def remove_points_in_boxes3d(points: ArrayOrTensor, boxes3d: Array | Tensor) -> ArrayOrTensor:
    """Drop the points that are inside any box.

    Args:
        points: `[P, 3 or more]`, in the LiDAR frame.
        boxes3d: `[N, 7]` LiDAR boxes.

    Returns:
        The other points, with all their columns.
    """
    boxes_per_point = points_in_boxes_cpu(points[:, :3], boxes3d).sum(0)
    return points[boxes_per_point == 0]


def boxes3d_kitti_camera_to_lidar(boxes3d_camera: Array, calib: Calibration) -> Array:
    """Convert KITTI camera boxes to LiDAR boxes.

    Args:
        boxes3d_camera: `[N, 7]` camera boxes.
        calib: The frame's calibration.

    Returns:
        `[N, 7]` LiDAR boxes.
    """
    length, height, width, rotation_y = boxes3d_camera[:, 3:7].T
    x, y, bottom = calib.rect_to_lidar(boxes3d_camera[:, :3]).T
    heading = -math.pi / 2 - rotation_y
    return np.column_stack([x, y, bottom + height / 2, length, width, height, heading])


def boxes3d_lidar_to_kitti_camera(boxes3d_lidar: Array, calib: Calibration) -> Array:
    """Convert LiDAR boxes to KITTI camera boxes.

    Args:
        boxes3d_lidar: `[N, 7 or more]` LiDAR boxes.
        calib: The frame's calibration.

    Returns:
        `[N, 7]` camera boxes.
    """
    x, y, z, length, width, height, heading = boxes3d_lidar[:, :7].T
    bottom_centres = calib.lidar_to_rect(np.column_stack([x, y, z - height / 2]))
    rotation_y = -math.pi / 2 - heading
    return np.column_stack([bottom_centres, length, height, width, rotation_y])


def boxes3d_to_corners3d_kitti_camera(boxes3d: Array, bottom_center: bool = True) -> Array:
    """Find the corners of KITTI camera boxes.

    Args:
        boxes3d: `[N, 7]` camera boxes.
        bottom_center: Whether their position is the centre of the bottom face, as in KITTI, or that of the box.

    Returns:
        `[N, 8, 3]` float32 in the rectified camera frame: the bottom face, and then the top.
    """
    bottom_y = 0.0  # in heights; y points down
    if not bottom_center:
        bottom_y = 0.5
    bottom = [(x / 2, bottom_y, z / 2) for x, z in _FACE_CORNERS]
    top = [(x / 2, bottom_y - 1, z / 2) for x, z in _FACE_CORNERS]

    offsets = np.array(bottom + top) * boxes3d[:, None, 3:6]
    offsets[..., ::2] = rotate_xy(offsets[..., ::2], -boxes3d[:, 6:7])  # x and z span the ground
    return (offsets + boxes3d[:, None, :3]).astype(np.float32)


def boxes3d_kitti_camera_to_imageboxes(
    boxes3d: Array, calib: Calibration, image_shape: Sequence[int] | Array | None = None
) -> Array:
    """Find the outlines of KITTI camera boxes in the image.

    Args:
        boxes3d: `[N, 7]` camera boxes.
        calib: The frame's calibration.
        image_shape: The image's height and width, if the outlines are to be clipped to it.

    Returns:
        `[N, 4]` pixels: left, top, right, bottom.
    """
    corners = boxes3d_to_corners3d_kitti_camera(boxes3d)
    pixels, _ = calib.rect_to_img(corners.reshape(-1, 3))
    pixels = pixels.reshape(-1, 8, 2)
    outlines = np.concatenate([pixels.min(axis=1), pixels.max(axis=1)], axis=1)
    if image_shape is None:
        return outlines
    height, width = np.array(image_shape)[:2]
    return outlines.clip(0, np.array([width, height, width, height]) - 1)
