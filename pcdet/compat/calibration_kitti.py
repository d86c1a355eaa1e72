"""OpenPCDet's KITTI calibration, which moves points between the LiDAR, the rectified camera and the image."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pcdet.datasets.kitti.camera import camera_from_lidar
from pcdet.io.kitti_calibration import read_matrices
from pcdet.structures.geometry import Array, transform_points

# OpenPCDet's name for each matrix of KITTI's file.
_OPENPCDET_NAMES = {"P2": "P2", "R0_rect": "R0", "Tr_velo_to_cam": "Tr_velo2cam"}


def get_calib_from_file(calib_file: str | Path) -> dict[str, Array]:
    """Read one of KITTI's calibration files.

    Args:
        calib_file: The file.

    Returns:
        The float32 matrices `P2` `[3, 4]`, `R0` `[3, 3]` and `Tr_velo2cam` `[3, 4]`.

    Raises:
        DataError: If the file is missing or malformed.
    """
    matrices = read_matrices(Path(calib_file))
    return {_OPENPCDET_NAMES[key]: matrix.astype(np.float32) for key, matrix in matrices.items()}


class Calibration:
    """One frame's calibration. "rect" is the rectified camera frame: x right, y down, z forward, in metres.

    Args:
        calib_file: A calibration file, or the matrices as `get_calib_from_file` returns them.

    Attributes:
        P2: `[3, 4]`, which projects the rectified camera frame to the left colour image.
        R0: `[3, 3]`, which rectifies the camera frame.
        V2C: `[3, 4]`, from the LiDAR frame to the camera frame.
        fu: The horizontal focal length, in pixels.
        fv: The vertical focal length, in pixels.
        cu: The principal point's column.
        cv: The principal point's row.
        tx: That camera's offset along x, in metres.
        ty: Its offset along y, in metres.
    """

    def __init__(self, calib_file: str | Path | Mapping[str, Array]) -> None:
        if isinstance(calib_file, Mapping):
            matrices = calib_file
        else:
            matrices = get_calib_from_file(calib_file)
        self.P2 = matrices["P2"]
        self.R0 = matrices["R0"]
        self.V2C = matrices["Tr_velo2cam"]

        self.fu, _, self.cu, column_shift = self.P2[0]
        _, self.fv, self.cv, row_shift = self.P2[1]
        self.tx = -column_shift / self.fu
        self.ty = -row_shift / self.fv

    def cart_to_hom(self, pts: Array) -> Array:
        """Make points homogeneous.

        Args:
            pts: `[N, 2 or 3]`.

        Returns:
            The points, with a last column of ones.
        """
        return np.column_stack([pts, np.ones(len(pts), np.float32)])

    def lidar_to_rect(self, pts_lidar: Array) -> Array:
        """Move points from the LiDAR frame to the rectified camera frame.

        Args:
            pts_lidar: `[N, 3]`.

        Returns:
            `[N, 3]`.
        """
        rect_from_lidar = camera_from_lidar(self.R0, self.V2C)
        return transform_points(rect_from_lidar.astype(np.float32), pts_lidar)

    def rect_to_lidar(self, pts_rect: Array) -> Array:
        """Move points from the rectified camera frame to the LiDAR frame.

        Args:
            pts_rect: `[N, 3]`.

        Returns:
            `[N, 3]`.
        """
        lidar_from_rect = np.linalg.inv(camera_from_lidar(self.R0, self.V2C))
        return transform_points(lidar_from_rect.astype(np.float32), pts_rect)

    def rect_to_img(self, pts_rect: Array) -> tuple[Array, Array]:
        """Project points of the rectified camera frame into the image.

        Args:
            pts_rect: `[N, 3]`.

        Returns:
            Pixels `[N, 2]` as column and row, and depths `[N]` in metres.
        """
        projected = transform_points(self.P2, pts_rect)
        pixels = projected[:, :2] / pts_rect[:, 2:]
        depths = projected[:, 2] - self.P2[2, 3]
        return pixels, depths

    def lidar_to_img(self, pts_lidar: Array) -> tuple[Array, Array]:
        """Project points of the LiDAR frame into the image.

        Args:
            pts_lidar: `[N, 3]`.

        Returns:
            Pixels `[N, 2]` as column and row, and depths `[N]` in metres.
        """
        return self.rect_to_img(self.lidar_to_rect(pts_lidar))

    def img_to_rect(self, u: Array, v: Array, depth_rect: Array) -> Array:
        """Lift pixels of known depth into the rectified camera frame.

        Args:
            u: `[N]` columns.
            v: `[N]` rows.
            depth_rect: `[N]` metres along z.

        Returns:
            `[N, 3]`.
        """
        x = (u - self.cu) / self.fu * depth_rect + self.tx
        y = (v - self.cv) / self.fv * depth_rect + self.ty
        return np.column_stack([x, y, depth_rect])

    def corners3d_to_img_boxes(self, corners3d: Array) -> tuple[Array, Array]:
        """Project the corners of boxes into the image.

        Args:
            corners3d: `[N, 8, 3]`, in the rectified camera frame.

        Returns:
            Outlines `[N, 4]` as left, top, right and bottom, and the corners' pixels `[N, 8, 2]`.
        """
        projected = transform_points(self.P2, corners3d)
        pixels = projected[..., :2] / projected[..., 2:]
        outlines = np.concatenate([pixels.min(axis=1), pixels.max(axis=1)], axis=1)
        return outlines, pixels
