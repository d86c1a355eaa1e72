"""A frame's left colour camera, and boxes between its rectified frame and the LiDAR's.

KITTI labels objects in the camera frame (x right, y down, z forward), by the centre of their bottom face and a
rotation about y. pcdet works in the LiDAR frame (x forward, y left, z up), with box centres and a heading about z.
"""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcdet.datasets.point_loops import in_image
from pcdet.errors import DataError
from pcdet.io.kitti_labels import KittiObjects
from pcdet.io.rows import Row, read_rows
from pcdet.structures.geometry import Array, rotate_xy, transform_points, wrap_angle

_MATRIX_SHAPES = {"P2": (3, 4), "R0_rect": (3, 3), "Tr_velo_to_cam": (3, 4)}
_MATRIX_SPELLINGS = {
    "p2": "P2",
    "r0_rect": "R0_rect",
    "r_rect": "R0_rect",
    "tr_velo_to_cam": "Tr_velo_to_cam",
    "tr_velo_cam": "Tr_velo_to_cam",
}
_NEAREST_DEPTH = 0.01  # metres; a corner behind the camera would project to the wrong side
# A unit box's corners from the centre of its bottom face, along its length, height and width.
_UNIT_CORNERS = np.array(list(itertools.product((-0.5, 0.5), (-1.0, 0.0), (-0.5, 0.5))))


@dataclass(frozen=True)
class Camera:
    """The calibration of one frame.

    Attributes:
        camera_from_lidar: `[4, 4]` from the LiDAR frame to the rectified camera frame.
        image_from_camera: `[3, 4]` the projection, KITTI's P2.
        image_size: `[2]` width and height in pixels.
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

    def sees(self, points: Array) -> Array:
        """Return bool `[N]`: which of the points `[N, 3 or more]`, in the LiDAR frame, fall in the image."""
        width, height = self.image_size
        return in_image(points, self.image_from_lidar, width, height)

    def lidar_boxes(self, objects: KittiObjects) -> Array:
        """Convert KITTI's labels to float32 boxes `[N, 7]` in the LiDAR frame."""
        length, height, width = objects.dimensions.T
        centres = transform_points(np.linalg.inv(self.camera_from_lidar), objects.location)
        centres[:, 2] += height / 2
        heading = -math.pi / 2 - objects.rotation_y
        return np.column_stack([centres, length, width, height, heading]).astype(np.float32)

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
        last_pixel = np.tile(self.image_size - 1, 2)
        outlines = np.clip(self.outlines(boxes), 0, last_pixel)
        viewing_angle = np.arctan2(-boxes[:, 1], boxes[:, 0])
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
        return location, dimensions, rotation_y


def camera_from_lidar(rectification: Array, reference_from_lidar: Array) -> Array:
    """Combine R0_rect and Tr_velo_to_cam, either of which may be padded, to one matrix `[4, 4]`."""
    return np.vstack([rectification[:3, :3] @ reference_from_lidar[:3], [0, 0, 0, 1]])


def read_matrices(path: Path) -> dict[str, Array]:
    """Read `P2`, `R0_rect` and `Tr_velo_to_cam` from a calibration file. Its other lines are passed over.

    Raises:
        DataError: If one of the three is missing, given twice, or has a wrong number of values.
    """
    matrices = {}
    for row in read_rows(path):
        spelling = row.fields[0].partition(":")[0]
        name = _MATRIX_SPELLINGS.get(spelling.lower())
        if name is None:
            continue
        values = _values_after_name(row)
        if name in matrices:
            raise row.error(f"{name} is given twice", "remove one of the two")
        rows, columns = _MATRIX_SHAPES[name]
        if len(values) != rows * columns:
            raise row.error(f"{name} has {len(values)} values", f"give its {rows} x {columns} matrix, row by row")
        matrices[name] = values.reshape(rows, columns)
    missing = [name for name in _MATRIX_SHAPES if name not in matrices]
    if missing:
        raise DataError(f"the calibration lacks {', '.join(missing)}", path=path, fix="add a line `NAME: values`")
    return matrices


def _values_after_name(row: Row) -> Array:
    """The colon may touch the name, the first value, both or neither."""
    joined_to_name = row.fields[0].partition(":")[2]
    fields = [field for field in (joined_to_name, *row.fields[1:]) if field.strip(":")]
    return np.array(row._replace(fields=fields).numbers())


def read_camera(path: Path, image_size: tuple[int, int]) -> Camera:
    """Read a calibration file, for images of this width and height.

    Raises:
        DataError: If the file is malformed, or its motion cannot be inverted.
    """
    matrices = read_matrices(path)
    transform = camera_from_lidar(matrices["R0_rect"], matrices["Tr_velo_to_cam"])
    if abs(np.linalg.det(transform)) < 1e-6:
        raise DataError("R0_rect and Tr_velo_to_cam are not a rigid motion", path=path, fix="correct their rotations")
    return Camera(transform, matrices["P2"], np.array(image_size))


def read_plane(path: Path) -> Array:
    """Read a road plane's coefficients `[4]` in the camera frame, which are the file's last line."""
    rows = list(read_rows(path))
    if not rows or len(rows[-1].fields) != 4 or rows[-1].numbers()[1] == 0:
        problem = "the last line should be a road plane, `a b c d`, with b not 0"
        raise DataError(problem, path=path, fix="correct the file, or remove it: planes are optional")
    return np.array(rows[-1].numbers())
