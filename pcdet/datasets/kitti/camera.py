"""A frame's left colour camera, and boxes between its rectified frame and the LiDAR's."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcdet.datasets.point_loops import in_image
from pcdet.errors import DataError
from pcdet.io.kitti_labels import KittiObjects
from pcdet.io.rows import read_rows
from pcdet.structures.geometry import Array, rotate_xy, transform_points, wrap_angle

_SHAPES = {"P2": (3, 4), "R0_rect": (3, 3), "Tr_velo_to_cam": (3, 4)}
_KEYS = {key.lower(): key for key in _SHAPES} | {"r_rect": "R0_rect", "tr_velo_cam": "Tr_velo_to_cam"}
_NEAREST_DEPTH = 0.01  # metres; a corner behind the camera would project to the wrong side
_CORNERS = np.array(list(itertools.product((-0.5, 0.5), (-1.0, 0.0), (-0.5, 0.5))))  # length, height, width


@dataclass(frozen=True)
class Camera:
    """Its rectified frame has x right, y down and z forward."""

    camera_from_lidar: Array  # [4, 4]
    image_from_camera: Array  # [3, 4]
    image_size: Array  # [2] pixels: width, height

    @property
    def image_from_lidar(self) -> Array:
        """`[3, 4]`. As in OpenPCDet, its depth is the rectified one, which is 5 mm off the projection's own."""
        return np.vstack([self.image_from_camera[:2] @ self.camera_from_lidar, self.camera_from_lidar[2]])

    def sees(self, points: Array) -> Array:
        """Which of `points: [N, 3 or more]`, in the LiDAR frame, fall in the image."""
        return in_image(points, self.image_from_lidar, *self.image_size)

    def lidar_boxes(self, objects: KittiObjects) -> Array:
        """float32 `[N, 7]`."""
        centres = transform_points(np.linalg.inv(self.camera_from_lidar), objects.location)
        length, height, width = objects.dimensions.T
        centres[:, 2] += height / 2
        return np.column_stack([centres, length, width, height, -math.pi / 2 - objects.rotation_y]).astype(np.float32)

    def lidar_plane(self, plane: Array) -> Array:
        """The coefficients `[4]` of a plane, from this camera's frame to the LiDAR's."""
        return plane @ self.camera_from_lidar

    def objects(self, boxes: Array, names: Array, scores: Array) -> KittiObjects:
        """The inverse of `lidar_boxes`, with each box's outline in the image. Occlusion and truncation are -1."""
        boxes, unknown = boxes.astype(np.float64), np.full(len(boxes), -1.0)
        location, dimensions, rotation_y = self._poses(boxes)
        outline = np.clip(self.outlines(boxes), 0, np.tile(self.image_size - 1, 2))
        alpha = wrap_angle(rotation_y - np.arctan2(-boxes[:, 1], boxes[:, 0]))
        return KittiObjects.from_fields(
            names, unknown, unknown, alpha, outline, dimensions, location, rotation_y, scores
        )

    def outlines(self, boxes: Array) -> Array:
        """`[N, 4]` pixels: left, top, right and bottom of the projected corners. They may lie outside the image."""
        location, dimensions, rotation_y = self._poses(boxes)
        corners = _CORNERS * dimensions[:, None]
        corners[..., ::2] = rotate_xy(corners[..., ::2], -rotation_y[:, None])
        corners += location[:, None]
        corners[..., 2] = corners[..., 2].clip(min=_NEAREST_DEPTH)
        pixels = transform_points(self.image_from_camera, corners)[..., :2] / corners[..., 2:]
        return np.concatenate([pixels.min(1), pixels.max(1)], axis=1)

    def _poses(self, boxes: Array) -> tuple[Array, Array, Array]:
        """KITTI's location, dimensions and rotation_y."""
        bottoms = boxes[:, :3] - boxes[:, 5:6] * [0, 0, 0.5]
        rotation_y = wrap_angle(-math.pi / 2 - boxes[:, 6])
        return transform_points(self.camera_from_lidar, bottoms), boxes[:, [3, 5, 4]], rotation_y


def camera_from_lidar(rectification: Array, reference_from_lidar: Array) -> Array:
    """`[4, 4]` from R0_rect and Tr_velo_to_cam, either of which may be padded."""
    return np.vstack([rectification[:3, :3] @ reference_from_lidar[:3], [0, 0, 0, 1]])


def read_matrices(path: Path) -> dict[str, Array]:
    matrices = {}
    for row in read_rows(path):
        name, _, first = row.fields[0].partition(":")
        if key := _KEYS.get(name.lower()):
            values = row._replace(fields=[field for field in (first, *row.fields[1:]) if field.strip(":")]).numbers()
            if key in matrices:
                raise row.error(f"{key} is given twice", "remove one of the two")
            if len(values) != math.prod(_SHAPES[key]):
                rows, columns = _SHAPES[key]
                raise row.error(f"{key} has {len(values)} values", f"give its {rows} x {columns} matrix, row by row")
            matrices[key] = np.reshape(values, _SHAPES[key])
    if missing := [key for key in _SHAPES if key not in matrices]:
        raise DataError(f"the calibration lacks {', '.join(missing)}", path=path, fix="add a line `NAME: values`")
    return matrices


def read_camera(path: Path, image_size: tuple[int, int]) -> Camera:
    matrices = read_matrices(path)
    transform = camera_from_lidar(matrices["R0_rect"], matrices["Tr_velo_to_cam"])
    if abs(np.linalg.det(transform)) < 1e-6:
        raise DataError("R0_rect and Tr_velo_to_cam are not a rigid motion", path=path, fix="correct their rotations")
    return Camera(transform, matrices["P2"], np.array(image_size))


def read_plane(path: Path) -> Array:
    """A road plane's coefficients `[4]` in the camera frame: the file's last line."""
    rows = list(read_rows(path))
    if not rows or len(rows[-1].fields) != 4 or rows[-1].numbers()[1] == 0:
        problem = "the last line should be a road plane, `a b c d`, with b not 0"
        raise DataError(problem, path=path, fix="correct the file, or remove it: planes are optional")
    return np.array(rows[-1].numbers())
