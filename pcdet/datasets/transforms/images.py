"""The steps that concern camera images."""

import numpy as np
from numpy.random import Generator
from pydantic import PositiveFloat

from pcdet.config import settings as config
from pcdet.datasets.cameras.warps import mirrored, rotated
from pcdet.datasets.scene import Scene
from pcdet.datasets.transforms.steps import Step, register_augmentation, register_processor
from pcdet.models.layout import IMAGENET_MEAN, IMAGENET_STD


@register_augmentation("imgaug")
class ImageAugmentation(Step):
    """Mirrors and rotates each camera's image on its own. The scan stays as it is, and the cameras' matrices follow."""

    class Settings(config.Settings):
        """The keys of `imgaug`."""

        rot_lim: tuple[float, float] = (0, 0)
        """The range that the angle is drawn from, in degrees."""
        rand_flip: bool = False
        """Whether half of the images are mirrored from left to right."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        [rng] = rng.spawn(1)  # so that the points' draws do not depend on whether the images were read
        cameras = []
        for camera in scene.cameras:
            if isinstance(camera.image, np.ndarray):
                if self.settings.rand_flip and rng.random() < 0.5:
                    camera = mirrored(camera)
                camera = rotated(camera, rng.uniform(*sorted(self.settings.rot_lim)))
            cameras.append(camera)
        return scene.replace(cameras=tuple(cameras))


@register_processor("image_calibrate")
class ImageCalibration(Step):
    """Does nothing, since every step keeps the cameras' matrices true. OpenPCDet's configs list it."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        return scene


@register_processor("image_normalize")
class ImageNormalisation(Step):
    """Says how images are normalised. They travel as bytes, so the image backbone does it, on its device."""

    class Settings(config.LowerCaseSettings):
        """The keys of `image_normalize`."""

        mean: tuple[float, float, float] = IMAGENET_MEAN
        """What is subtracted from red, green and blue, once they run from 0 to 1."""
        std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = IMAGENET_STD
        """What they are then divided by."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        return scene
