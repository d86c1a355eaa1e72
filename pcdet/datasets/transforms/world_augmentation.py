"""Augmentations that move the whole scene."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from numpy.random import Generator
from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat, PositiveFloat

from pcdet.config import settings as config
from pcdet.datasets.point_loops import moved
from pcdet.datasets.scene import Scene
from pcdet.datasets.transforms.steps import Step, register_augmentation
from pcdet.structures.geometry import Array


def ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower end first")
    return bounds


def _about_zero(value: Any) -> Any:
    return (-value, value) if isinstance(value, int | float) else value


def _for_each_axis(value: Any) -> Any:
    return (value,) * 3 if isinstance(value, int | float) else value


AngleRange = Annotated[tuple[float, float], BeforeValidator(_about_zero), AfterValidator(ordered)]
ScaleRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(ordered)]


def _moved(scene: Scene, linear: Array, shift: Array | float = 0) -> Scene:
    """Map each position p to `linear @ p + shift`. `linear: [3, 3]` keeps angles and the vertical."""
    matrix, inverse = np.eye(4), np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = linear, shift
    inverse[:3, :3] = linear.T / linear[2, 2] ** 2
    inverse[:3, 3] = inverse[:3, :3] @ -matrix[:3, 3]
    boxes = moved(scene.boxes, matrix)
    boxes[:, 3:6] *= float(linear[2, 2])
    along_x, along_y = linear[:2, :2] @ [np.cos(boxes[:, 6]), np.sin(boxes[:, 6])]
    boxes[:, 6] = np.arctan2(along_y, along_x)
    if boxes.shape[1] > 7:
        boxes[:, 7:9] = boxes[:, 7:9] @ linear[:2, :2].T
    ground, projection = (None if own is None else own @ inverse for own in (scene.ground, scene.image_from_lidar))
    return scene.replace(points=moved(scene.points, matrix), boxes=boxes, ground=ground, image_from_lidar=projection)


@register_augmentation("random_world_flip")
class Flip(Step):
    """Mirrors half of the scenes in each listed axis. A flip along x negates y."""

    class Settings(config.Settings):
        along_axis_list: tuple[Literal["x", "y"], ...]

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        for axis in self.settings.along_axis_list:
            if rng.random() < 0.5:
                scene = _moved(scene, np.diag([1.0, -1.0, 1.0] if axis == "x" else [-1.0, 1.0, 1.0]))
        return scene


@register_augmentation("random_world_rotation")
class Rotation(Step):
    class Settings(config.Settings):
        world_rot_angle: AngleRange

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        angle = rng.uniform(*self.settings.world_rot_angle)
        cos, sin = math.cos(angle), math.sin(angle)
        return _moved(scene, np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]))


@register_augmentation("random_world_scaling")
class Scaling(Step):
    class Settings(config.Settings):
        world_scale_range: ScaleRange

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        return _moved(scene, np.eye(3) * rng.uniform(*self.settings.world_scale_range))


@register_augmentation("random_world_translation")
class Translation(Step):
    class Settings(config.Settings):
        noise_translate_std: Annotated[
            tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat], BeforeValidator(_for_each_axis)
        ]

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        return _moved(scene, np.eye(3), rng.normal(0, self.settings.noise_translate_std))
