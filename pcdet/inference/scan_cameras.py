"""Gets a scan's cameras ready for a model, for `Predictor`."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from pcdet.console import log
from pcdet.datasets.custom.cameras import LAYOUT_FIX, cameras_beside
from pcdet.datasets.kitti.camera import KittiCamera
from pcdet.datasets.kitti.source import KittiSettings
from pcdet.datasets.kitti.virtual_points import REAL, VIRTUAL, as_model_input, with_virtual_points
from pcdet.errors import DataError
from pcdet.experiment import Experiment
from pcdet.io.images import read_image
from pcdet.models import Detector
from pcdet.structures import Camera
from pcdet.structures.geometry import Array

_CAMERA_KEYS = {"camera_images", "image_from_lidar"}
_KITTI_COLUMNS = 4
_LOOKING_ALONG_X = np.array([[32.0, -32, 0, 0], [32, 0, -32, 0], [1, 0, 0, 0]])


class ScanCameras:
    """Knows what one model wants of a scan's cameras: nothing, a matrix, or images and perhaps their 2D detections.

    Attributes:
        are_needed: Whether the model reads any of that.
        images_are_read: Whether its pipeline is to load images.
        plain_columns: How many values a point has in a scan's `.bin` file, which is before any virtual point.
    """

    def __init__(self, experiment: Experiment, model: Detector) -> None:
        self._experiment = experiment
        self._settings = experiment.pipelines[False].settings
        self._loader = experiment.pipelines[False].camera_loader
        self.are_needed = any(_CAMERA_KEYS.intersection(getattr(part, "needs", ())) for part in model.children())
        self.images_are_read = self.are_needed and self._loader is not None
        self._is_virconv = isinstance(self._settings, KittiSettings) and self._settings.adds_virtual_points
        self.plain_columns = self._settings.columns
        if self._is_virconv:
            self.plain_columns = _KITTI_COLUMNS

    def choose(self, given: Sequence[Camera] | None, scan: Path | None) -> list[Camera]:
        """The cameras that the model uses, of those that are given or else of those beside the scan's file.

        Raises:
            DataError: If there are none, or one of CAMERA_CONFIG.CAMERAS is not among them.
        """
        if not self.are_needed:
            return []
        if given is None:
            given = _stored_cameras(scan)
        settings = self._settings.camera_settings
        if settings is None or settings.cameras is None or not given:
            return list(given)
        by_name = {camera.name: camera for camera in given}
        if lacking := [name for name in settings.cameras if name not in by_name]:
            problem = f"the model uses the cameras {', '.join(lacking)}, and the scan has {', '.join(by_name)}"
            raise DataError(problem, path=scan, fix="name the cameras so, or set DATA_CONFIG.CAMERA_CONFIG.CAMERAS")
        return [by_name[name] for name in settings.cameras]

    def made_up(self) -> list[Camera]:
        """Cameras to warm the model up with."""
        if not self.are_needed:
            return []
        return [Camera(_LOOKING_ALONG_X, np.zeros((64, 64, 3), np.uint8), detections=())]

    def for_pipeline(self, cameras: Sequence[Camera]) -> tuple[Camera, ...]:
        """The cameras for a scene. An image's file without `detections` will be looked up in DETECTIONS_2D."""
        if self._loader is None:
            return tuple(camera.replace(image=None) for camera in cameras)
        files = [camera.image for camera in cameras if isinstance(camera.image, Path) and camera.detections is None]
        if files and self._loader.reads_detections:
            index = self._loader.detections or self._loader.open_detections(self._experiment.data_folder())
            index.check_images(files)
        return tuple(cameras)

    def with_virtual_points(self, points: Array, cameras: Sequence[Camera]) -> Array:
        """Give VirConv's input `[N, 8]` its virtual points, unless it has them. Other models' points stay as they are.

        Raises:
            DataError: If they are needed, and the camera has no image.
        """
        if not self._is_virconv:
            return points
        if np.isin(points[:, -1], (VIRTUAL, REAL)).all():
            return as_model_input(points)
        if not cameras or cameras[0].image is None:
            fix = "give the camera its image, or give a scan that has its virtual points"
            raise DataError("virtual points need the camera's image", fix=fix)
        _warn_of_completed_depth()
        image = cameras[0].image
        if isinstance(image, Path):
            image = read_image(image)
        height, width, _ = image.shape
        # Any frame whose third coordinate is the depth serves as the camera's.
        image_from_lidar = np.vstack([cameras[0].image_from_lidar, [0, 0, 0, 1]])
        camera = KittiCamera(image_from_lidar, np.eye(3, 4), np.array([width, height]))
        return as_model_input(with_virtual_points(points[:, :_KITTI_COLUMNS], camera, image))


def _stored_cameras(scan: Path | None) -> list[Camera]:
    cameras = []
    fix = "give them as `cameras=[Camera(...)]`"
    if scan is not None:
        cameras = cameras_beside(scan)
        fix = f"{LAYOUT_FIX}; or use KITTI's layout; in Python, {fix}"
    if not cameras:
        raise DataError("the model needs each scan's cameras, and this one has none", path=scan, fix=fix)
    return cameras


@cache  # once
def _warn_of_completed_depth() -> None:
    log.warning(
        "The virtual points are completed from the scan itself. If the model was trained on a network's, give it "
        "scans that have those, as in velodyne_depth/."
    )
