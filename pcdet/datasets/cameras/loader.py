"""Reads a frame's images, lifts their 2D detections, and fits them to the model's size."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.random import Generator

from pcdet.console import log
from pcdet.datasets.cameras.detections import DetectionIndex
from pcdet.datasets.cameras.lifting import lift, lifted_channels
from pcdet.datasets.cameras.settings import CameraSettings
from pcdet.datasets.cameras.warps import fitted
from pcdet.datasets.scene import Scene
from pcdet.datasets.source import Source
from pcdet.datasets.transforms.steps import StepContext
from pcdet.errors import ConfigError, DataError
from pcdet.io.images import read_image
from pcdet.structures import Camera
from pcdet.structures.cameras import LiftedPoints
from pcdet.structures.geometry import Array

Report = Callable[[DataError], None]


class CameraLoader:
    """The first part of a pipeline that has a CAMERA_CONFIG. Afterwards every camera has an image of FINAL_DIM.

    Attributes:
        detections: The file of DETECTIONS_2D, once it is open.
    """

    def __init__(self, settings: CameraSettings, context: StepContext) -> None:
        self._settings = settings
        self._context = context
        self._lifting = context.data.lifting_settings
        self.detections: DetectionIndex | None = None

    @property
    def lifted_channels(self) -> int:
        """The number of values that a lifted point has, or 0 if none are made."""
        if self._lifting is None:
            return 0
        return lifted_channels(self._context.class_names)

    @property
    def reads_detections(self) -> bool:
        """Whether the config names a file of 2D detections."""
        return self._lifting is not None and self._lifting.detections_2d is not None

    def open_detections(self, root: Path) -> DetectionIndex:
        """Open that file, in the data folder `root`."""
        assert self._lifting is not None
        self.detections = DetectionIndex(root, self._lifting, self._context.training, self._context.class_names)
        return self.detections

    def attach(self, source: Source) -> None:
        """Open the 2D detections, and check that they are those of the source's images.

        Raises:
            DataError: If they are not, or if they are labels and real frames are to be evaluated.
            ConfigError: If nothing says where lifted points come from.
        """
        if not self.reads_detections:
            if self._lifting is not None and not source.stores_lifted_points:
                raise ConfigError("VIRTUAL_POINTS has no DETECTIONS_2D", fix="name a 2D detector's COCO file there")
            return
        index = self.open_detections(source.root)
        cameras = (camera for frame in range(len(source)) for camera in source.cameras(frame))
        index.check_images(camera.image for camera in cameras if isinstance(camera.image, Path))
        if not index.has_labels:
            return
        problem = "its objects have no scores, so they are labels, which give away each object's class and direction"
        if self._context.training:
            log.warning(f"{index.path}: {problem}. The model will trust a real detector too much")
        elif not source.simulated:
            fix = "evaluate with a 2D detector's results, or train with --no_validation"
            raise DataError(problem, path=index.path, fix=fix)

    def __call__(self, scene: Scene, rng: Generator, report: Report | None) -> Scene:
        """Load the scene's cameras. With `report`, one that is unreadable becomes blank; otherwise that raises."""
        keeps_lifted = True
        if self._lifting is not None and self._context.training:
            keeps_lifted = rng.random() >= self._lifting.frame_dropout

        cameras = []
        if not scene.cameras and report is not None:
            report(DataError(f"frame {scene.frame_id} has no camera", fix="add its images and their calibration"))
        for camera in scene.cameras:
            try:
                cameras.append(self._load(camera, scene, rng, keeps_lifted))
            except DataError as error:
                if report is None:
                    raise
                report(error)
                cameras.append(self._blank(camera.name))
        return scene.replace(cameras=tuple(cameras) or (self._blank("none"),))

    def _load(self, camera: Camera, scene: Scene, rng: Generator, keeps_lifted: bool) -> Camera:
        if camera.image is None:
            raise DataError(f"frame {scene.frame_id} has no image from {camera.name}", fix="restore it")
        if isinstance(camera.image, Path):
            camera = self._read(camera, camera.image)
        if self._lifting is not None:
            lifted = self._no_points()
            if keeps_lifted:
                lifted = self._lifted(camera, scene, rng)
            camera = camera.replace(lifted=lifted)
        if self._context.training:
            return fitted(camera, self._settings.image, rng)
        return fitted(camera, self._settings.image, None)

    def _read(self, camera: Camera, file: Path) -> Camera:
        image = read_image(file)
        detections = camera.detections
        if detections is None and self.detections is not None:
            height, width, _ = image.shape
            detections = self.detections.in_image(file, width, height)
        return camera.replace(image=image, detections=detections)

    def _lifted(self, camera: Camera, scene: Scene, rng: Generator) -> LiftedPoints:
        assert self._lifting is not None
        lifted = camera.lifted
        if lifted is None:
            if camera.detections is None:
                fix = "give its `detections`, which may be an empty list; a pipeline finds them after `attach`"
                raise ConfigError(f"the config has VIRTUAL_POINTS, but {camera.name} has no 2D detections", fix=fix)
            lifted = lift(camera, self._key_scan(scene), self._context.class_names, self._lifting, rng)
        if not self._context.training:
            return lifted
        order = rng.permutation(len(lifted.points))  # a voxel keeps its first points
        return lifted._replace(points=lifted.points[order], pixels=lifted.pixels[order])

    def _key_scan(self, scene: Scene) -> Array:
        """`[N, 3]`. What has moved since an earlier sweep lies elsewhere in the image."""
        features = self._context.data.point_feature_encoding.src_feature_list
        if "timestamp" not in features:
            return scene.points[:, :3]
        return scene.points[scene.points[:, features.index("timestamp")] == 0, :3]

    def _blank(self, name: str) -> Camera:
        """Stands in for a missing camera. Its matrix of zeros projects no point, and lifts no pixel."""
        camera = Camera(np.zeros((3, 4)), np.zeros((*self._settings.image.final_dim, 3), np.uint8), name)
        if self._lifting is None:
            return camera
        return camera.replace(lifted=self._no_points())

    def _no_points(self) -> LiftedPoints:
        points = np.zeros((0, self.lifted_channels), np.float32)
        return LiftedPoints(points, np.zeros((0, 4), np.float32), np.zeros((3, 4)))
