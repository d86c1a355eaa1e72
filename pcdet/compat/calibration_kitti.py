"""Points `[N, 3]` between the LiDAR's frame, the rectified camera's, and the image."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pcdet.datasets.kitti.camera import camera_from_lidar, read_matrices
from pcdet.structures.geometry import Array, transform_points


def get_calib_from_file(calib_file: str | Path) -> dict[str, Array]:
    names = {"P2": "P2", "R0_rect": "R0", "Tr_velo_to_cam": "Tr_velo2cam"}
    return {names[key]: matrix.astype(np.float32) for key, matrix in read_matrices(Path(calib_file)).items()}


class Calibration:
    def __init__(self, calib_file: str | Path | Mapping[str, Array]) -> None:
        matrices = calib_file if isinstance(calib_file, Mapping) else get_calib_from_file(calib_file)
        self.P2, self.R0, self.V2C = matrices["P2"], matrices["R0"], matrices["Tr_velo2cam"]
        (self.fu, _, self.cu, shift_u), (_, self.fv, self.cv, shift_v) = self.P2[:2]
        self.tx, self.ty = -shift_u / self.fu, -shift_v / self.fv

    def cart_to_hom(self, pts: Array) -> Array:
        return np.column_stack([pts, np.ones(len(pts), np.float32)])

    def lidar_to_rect(self, pts_lidar: Array) -> Array:
        return transform_points(camera_from_lidar(self.R0, self.V2C).astype(np.float32), pts_lidar)

    def rect_to_lidar(self, pts_rect: Array) -> Array:
        return transform_points(np.linalg.inv(camera_from_lidar(self.R0, self.V2C)).astype(np.float32), pts_rect)

    def rect_to_img(self, pts_rect: Array) -> tuple[Array, Array]:
        """Pixels `[N, 2]`, and depths `[N]`."""
        projected = transform_points(self.P2, pts_rect)
        return projected[:, :2] / pts_rect[:, 2:], projected[:, 2] - self.P2[2, 3]

    def lidar_to_img(self, pts_lidar: Array) -> tuple[Array, Array]:
        return self.rect_to_img(self.lidar_to_rect(pts_lidar))

    def img_to_rect(self, u: Array, v: Array, depth_rect: Array) -> Array:
        x, y = (u - self.cu) / self.fu * depth_rect + self.tx, (v - self.cv) / self.fv * depth_rect + self.ty
        return np.column_stack([x, y, depth_rect])

    def corners3d_to_img_boxes(self, corners3d: Array) -> tuple[Array, Array]:
        """`[N, 8, 3]` in the camera's frame, to outlines `[N, 4]` and pixels `[N, 8, 2]`."""
        projected = transform_points(self.P2, corners3d)
        pixels = projected[..., :2] / projected[..., 2:]
        return np.concatenate([pixels.min(1), pixels.max(1)], axis=1), pixels
