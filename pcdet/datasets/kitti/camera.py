"""A frame's left colour camera, and boxes between its rectified frame and the LiDAR's.

KITTI labels objects in the camera frame (x right, y down, z forward), by the centre of their bottom face and a
rotation about y. pcdet works in the LiDAR frame (x forward, y left, z up), with box centres and a heading about z.
"""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from pcdet.datasets.point_loops import in_image
from pcdet.errors import DataError
from pcdet.io.kitti_calibration import read_matrices
from pcdet.io.kitti_labels import KittiObjects
from pcdet.io.rows import read_rows
from pcdet.structures.geometry import Array, map_headings, rotate_xy, transform_points, wrap_angle

UNKNOWN_IMAGE_SIZE = (0, 0)

# From a level direction's x and y in the LiDAR frame to its x and -z in the camera's, if both look the same way.
_STRAIGHT_AHEAD = np.array([[0.0, -1.0], [-1.0, 0.0]])
_MAX_MISALIGNMENT = 0.01  # about radians; KITTI's own cameras are within half of this
_MIN_UPRIGHTNESS = 0.2  # the cosine between the two frames' verticals
_NEAREST_DEPTH = 0.01  # metres; a corner behind the camera would project to the wrong side
# A unit box's corners from the centre of its bottom face, along its length, height and width.
_UNIT_CORNERS = np.array(list(itertools.product((-0.5, 0.5), (-1.0, 0.0), (-0.5, 0.5))))


@dataclass(frozen=True)
class KittiCamera:
    """The calibration of one frame.

    Attributes:
        camera_from_lidar: `[4, 4]` from the LiDAR frame to the rectified camera frame.
        image_from_camera: `[3, 4]` the projection, KITTI's P2.
        image_size: `[2]` width and height in pixels. They are 0 if there is no image to tell them.
    """

    camera_from_lidar: Array
    image_from_camera: Array
    image_size: Array

    @property
    def image_from_lidar(self) -> Array:
        """`[3, 4]` from the LiDAR frame to pixels times depth, and depth.

        As in OpenPCDet, the depth is the rectified one, which is 5 mm off that of the projection.
        """
        pixel_rows = self.image_from_camera[:2] @ self.camera_from_lidar
        depth_row = self.camera_from_lidar[2]
        return np.vstack([pixel_rows, depth_row])

    @property
    def has_image_size(self) -> bool:
        """Whether the field of view is known."""
        return bool(self.image_size.all())

    @property
    def is_turned(self) -> bool:
        """Whether headings go through the calibration's rotation. See `are_turned`."""
        return bool(are_turned(self.camera_from_lidar))

    def sees(self, points: Array) -> Array:
        """Return bool `[N]`: which of the points `[N, 3 or more]`, in the LiDAR frame, fall in the image.

        All do, if its size is unknown.
        """
        if not self.has_image_size:
            return np.ones(len(points), bool)
        width, height = self.image_size
        return in_image(points, self.image_from_lidar, width, height)

    def lidar_boxes(self, objects: KittiObjects, dtype: DTypeLike = np.float32) -> Array:
        """Convert KITTI's labels to boxes `[N, 7]` of `dtype` in the LiDAR frame."""
        length, height, width = objects.dimensions.T
        centres = transform_points(np.linalg.inv(self.camera_from_lidar), objects.location)
        centres[:, 2] += height / 2
        heading = -math.pi / 2 - objects.rotation_y
        if self.is_turned:
            heading = map_headings(np.linalg.inv(_level_directions(self.camera_from_lidar)), objects.rotation_y)
        return np.column_stack([centres, length, width, height, heading]).astype(dtype)

    def lidar_plane(self, plane: Array) -> Array:
        """Convert a plane's coefficients `[4]` from the camera frame to the LiDAR's."""
        return plane @ self.camera_from_lidar

    def objects(self, boxes: Array, names: Array, scores: Array) -> KittiObjects:
        """Convert detections to KITTI's form. This is the inverse of `lidar_boxes`.

        Args:
            boxes: `[N, 7]` in the LiDAR frame.
            names: `[N]` class names.
            scores: `[N]` confidences.

        Returns:
            The objects, each with its outline clipped to the image. Occlusion and truncation are -1, for unknown.
        """
        boxes = boxes.astype(np.float64)
        location, dimensions, rotation_y = self._camera_poses(boxes)
        outlines = self.outlines(boxes)
        if self.has_image_size:
            last_pixel = np.tile(self.image_size - 1, 2)
            outlines = np.clip(outlines, 0, last_pixel)
        viewing_angle = np.arctan2(-boxes[:, 1], boxes[:, 0])
        if self.is_turned:
            viewing_angle = np.arctan2(location[:, 0], location[:, 2])
        alpha = wrap_angle(rotation_y - viewing_angle)
        unknown = np.full(len(boxes), -1.0)
        return KittiObjects.from_fields(
            names, unknown, unknown, alpha, outlines, dimensions, location, rotation_y, scores
        )

    def outlines(self, boxes: Array) -> Array:
        """Project boxes into the image.

        Args:
            boxes: `[N, 7]` in the LiDAR frame.

        Returns:
            `[N, 4]` left, top, right and bottom of the projected corners, in pixels. They may lie outside the image.
        """
        location, dimensions, rotation_y = self._camera_poses(boxes)
        corners = _UNIT_CORNERS * dimensions[:, None]
        corners[..., ::2] = rotate_xy(corners[..., ::2], -rotation_y[:, None])  # the ground plane is x and z here
        corners += location[:, None]
        corners[..., 2] = corners[..., 2].clip(min=_NEAREST_DEPTH)
        pixels = transform_points(self.image_from_camera, corners)[..., :2] / corners[..., 2:]
        return np.concatenate([pixels.min(1), pixels.max(1)], axis=1)

    def _camera_poses(self, boxes: Array) -> tuple[Array, Array, Array]:
        """KITTI's location `[N, 3]`, dimensions `[N, 3]` as length, height and width, and rotation_y `[N]`."""
        bottom_centres = boxes[:, :3] - boxes[:, 5:6] * [0, 0, 0.5]
        location = transform_points(self.camera_from_lidar, bottom_centres)
        dimensions = boxes[:, [3, 5, 4]]
        rotation_y = wrap_angle(-math.pi / 2 - boxes[:, 6])
        if self.is_turned:
            rotation_y = map_headings(_level_directions(self.camera_from_lidar), boxes[:, 6])
        return location, dimensions, rotation_y


def are_turned(camera_from_lidar: Array) -> Array:
    """Tell which of the cameras `[..., 4, 4]` do not look along the LiDAR's x axis.

    For one that does, as nearly as KITTI's own, the heading is -pi/2 - rotation_y by custom, and published results rest
    on that. The same holds for one whose y axis is not roughly vertical, since rotation_y cannot be a turn about that.
    """
    directions = _level_directions(camera_from_lidar)
    misalignment = np.abs(directions - _STRAIGHT_AHEAD).max(axis=(-2, -1))
    is_upright = np.abs(np.linalg.det(directions)) > _MIN_UPRIGHTNESS
    return is_upright & (misalignment > _MAX_MISALIGNMENT)


def _level_directions(camera_from_lidar: Array) -> Array:
    """`[..., 2, 2]`: maps the cosine and sine of a heading to a multiple of those of its rotation_y."""
    return camera_from_lidar[..., [0, 2], :2] * [[1], [-1]]


def camera_from_lidar(rectification: Array, reference_from_lidar: Array) -> Array:
    """Combine R0_rect and Tr_velo_to_cam, either of which may be padded, to one matrix `[4, 4]`."""
    return np.vstack([rectification[:3, :3] @ reference_from_lidar[:3], [0, 0, 0, 1]])


def read_camera(path: Path, image_size: tuple[int, int] = UNKNOWN_IMAGE_SIZE) -> KittiCamera:
    """Read a calibration file, for images of this width and height.

    Raises:
        DataError: If the file is malformed, or its motion cannot be inverted.
    """
    matrices = read_matrices(path)
    transform = camera_from_lidar(matrices["R0_rect"], matrices["Tr_velo_to_cam"])
    if abs(np.linalg.det(transform)) < 1e-6:
        raise DataError("R0_rect and Tr_velo_to_cam are not a rigid motion", path=path, fix="correct their rotations")
    return KittiCamera(transform, matrices["P2"], np.array(image_size))


def read_plane(path: Path) -> Array:
    """Read a road plane's coefficients `[4]` in the camera frame, which are the file's last line."""
    rows = list(read_rows(path))
    if not rows or len(rows[-1].fields) != 4 or rows[-1].numbers()[1] == 0:
        problem = "the last line should be a road plane, `a b c d`, with b not 0"
        raise DataError(problem, path=path, fix="correct the file, or remove it: planes are optional")
    return np.array(rows[-1].numbers())
