"""A frame's cameras: each has an image, and one matrix from the scan to that image's pixels."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.errors import DataError
from pcdet.structures.geometry import Array, transform_points


class Detection2D(NamedTuple):
    """An object that a 2D detector found in a camera's image.

    Attributes:
        name: Its class.
        score: The detector's confidence, from 0 to 1.
        box: Its left, top, right and bottom edge, in pixels.
        mask: bool `[H, W]` over the whole image, or None if the detector gives only boxes.
    """

    name: str
    score: float
    box: tuple[float, float, float, float]
    mask: Array | None = None


class LiftedPoints(NamedTuple):
    """The K points in 3D that stand for a camera's 2D detections (multi-depth unprojection; Jiao et al., 2023).

    Attributes:
        points: `[K, 3 + classes + 2]`: x, y, z in the LiDAR frame, the detection's class as one-hot values, its score,
            and the time lag in seconds.
        pixels: `[K, 4]`: u and v in the image, the depth in metres, and 1 for a point of the scan or 0 for a virtual
            one.
        calibration: `[3, 4]`: the camera's matrix for the stored scan and image, which no augmentation changes.
    """

    points: Array
    pixels: Array
    calibration: Array


@dataclass(frozen=True, eq=False)
class Camera:
    """One camera's view of a frame. It is a pinhole camera, so undistort a wide lens's images first.

    u runs to the right and v downwards, both from the image's corner, so that pixel i covers i to i + 1.

    Attributes:
        image_from_lidar: `[3, 4]`: maps a point (x, y, z, 1) to (u * depth, v * depth, depth). It is all zeros for a
            camera that the frame has to do without.
        image: RGB uint8 `[H, W, 3]`, or a JPEG or PNG file that has not been read yet, or None.
        name: What messages and `CAMERA_CONFIG.CAMERAS` call it.
        detections: What a 2D detector found in the image as it is stored, for MSMDFusion.
        lifted: The points in 3D that the pipeline makes of those.
        calibration_file: Where the matrix comes from, for messages.

    Raises:
        DataError: If the matrix or the image has another shape or type.
    """

    image_from_lidar: Array
    image: Array | Path | None = None
    name: str = "camera"
    detections: Sequence[Detection2D] | None = None
    lifted: LiftedPoints | None = None
    calibration_file: Path | None = None

    def __post_init__(self) -> None:
        matrix = np.asarray(self.image_from_lidar)
        if matrix.shape not in ((3, 4), (4, 4)) or not np.isfinite(matrix).all():
            problem = f"the matrix of {self.name} must be finite and [3, 4], but is {list(matrix.shape)}"
            fix = "give the intrinsics times camera_from_lidar, as `Camera.from_calibration` does"
            raise DataError(problem, path=self.calibration_file, fix=fix)
        if len(matrix) == 4:
            matrix = matrix[:3]
        object.__setattr__(self, "image_from_lidar", matrix)
        object.__setattr__(self, "image", _checked_image(self.image, self.name))

    @classmethod
    def from_calibration(
        cls,
        intrinsics: Array,
        camera_from_lidar: Array,
        image: Array | Path | None = None,
        name: str = "camera",
        detections: Sequence[Detection2D] | None = None,
    ) -> "Camera":
        """Make a camera from the two matrices that a calibration gives.

        Args:
            intrinsics: `[3, 3]`, in pixels.
            camera_from_lidar: `[4, 4]` or `[3, 4]`, into a frame with x right, y down and z ahead.
            image: As for the class.
            name: As for the class.
            detections: As for the class.

        Returns:
            The camera.
        """
        matrix = np.asarray(intrinsics, float) @ np.asarray(camera_from_lidar, float)[:3]
        return cls(matrix, image, name, detections)

    def project(self, points: Array) -> Array:
        """Find where points lie in the image.

        Args:
            points: `[N, 3 or more]` in the LiDAR frame.

        Returns:
            float64 `[N, 3]`: u, v and the depth. u and v are NaN for a point that is not in front of the camera.
        """
        projected = transform_points(self.image_from_lidar, points[:, :3].astype(float))
        depths = projected[:, 2:]
        projected[:, :2] /= np.where(depths > 0, depths, np.nan)
        return projected

    def unproject(self, pixels: Array) -> Array:
        """Undo `project`.

        Args:
            pixels: `[N, 3]`: u, v and the depth.

        Returns:
            float64 `[N, 3]` in the LiDAR frame.
        """
        lidar_from_image = np.linalg.inv(np.vstack([self.image_from_lidar, [0, 0, 0, 1]]))
        depths = pixels[:, 2:]
        return transform_points(lidar_from_image, np.column_stack([pixels[:, :2] * depths, depths]))

    def moved(self, new_from_old: Array) -> "Camera":
        """Follow a move of the whole scan, so that each point keeps its pixel and its depth.

        Args:
            new_from_old: `[4, 4]`, the matrix that the points were moved with.

        Returns:
            A new camera.
        """
        lifted = self.lifted
        if lifted is not None:
            points = lifted.points.copy()
            points[:, :3] = transform_points(new_from_old, points[:, :3])
            lifted = lifted._replace(points=points)
        return self.replace(image_from_lidar=self.image_from_lidar @ np.linalg.inv(new_from_old), lifted=lifted)

    def warped(self, image: Array, new_from_old: Array) -> "Camera":
        """Follow a resize, crop, flip or rotation of the image.

        Args:
            image: The new image.
            new_from_old: `[3, 3]`: the affine map from an old (u, v, 1) to the new one.

        Returns:
            A new camera, without the `detections` of the old image.
        """
        lifted = self.lifted
        if lifted is not None:
            pixels = lifted.pixels.copy()
            pixels[:, :2] = pixels[:, :2] @ new_from_old[:2, :2].T + new_from_old[:2, 2]
            lifted = lifted._replace(pixels=pixels)
        matrix = new_from_old @ self.image_from_lidar
        return self.replace(image_from_lidar=matrix, image=image, lifted=lifted, detections=None)

    def replace(self, **changes: object) -> "Camera":
        """Copy the camera.

        Args:
            **changes: New values, by the names of the attributes.

        Returns:
            The changed copy.
        """
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


def inside_image(pixels: Array, width: int, height: int) -> Array:
    """bool `[N]`: which rows of `pixels: [N, 2 or more]` lie in an image of that size. Those with a NaN do not."""
    u = pixels[:, 0]
    v = pixels[:, 1]
    return (u >= 0) & (u < width) & (v >= 0) & (v < height)


def _checked_image(image: object, name: str) -> Array | Path | None:
    if image is None:
        return None
    if isinstance(image, str | Path):
        return Path(image)
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.size == 0:
        problem = f"the image of {name} is {pixels.dtype} {list(pixels.shape)}"
        raise DataError(problem, fix="give RGB bytes, uint8 [height, width, 3], or the image's file")
    return pixels
