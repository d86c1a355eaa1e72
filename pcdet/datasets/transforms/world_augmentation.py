"""Augmentations that move the whole scene: its points, its boxes, and the matrices that refer to them."""

import math
from typing import Annotated, Literal

import numpy as np
from numpy.random import Generator
from pydantic import BeforeValidator, NonNegativeFloat

from pcdet.config import settings as config
from pcdet.datasets.point_loops import transformed
from pcdet.datasets.scene import Scene
from pcdet.datasets.transforms.ranges import AngleRange, ScaleRange
from pcdet.datasets.transforms.steps import Step, register_augmentation
from pcdet.structures.fields import declaration_of
from pcdet.structures.geometry import Array

_FLIP_SIGNS = {"x": (1.0, -1.0, 1.0), "y": (-1.0, 1.0, 1.0)}


def _for_each_axis(value: object) -> object:
    """One number stands for all three axes."""
    if isinstance(value, int | float):
        return value, value, value
    return value


PerAxis = Annotated[tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat], BeforeValidator(_for_each_axis)]


@register_augmentation("random_world_flip")
class Flip(Step):
    """Mirrors half of the scenes in each listed axis."""

    class Settings(config.Settings):
        """The keys of `random_world_flip`."""

        along_axis_list: tuple[Literal["x", "y"], ...]
        """The axes to mirror in, each with a chance of one half. A flip along x negates y."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        for axis in self.settings.along_axis_list:
            if rng.random() < 0.5:
                scene = _move_scene(scene, np.diag(_FLIP_SIGNS[axis]))
        return scene


@register_augmentation("random_world_rotation")
class Rotation(Step):
    """Turns the scene about the vertical axis through the origin."""

    class Settings(config.Settings):
        """The keys of `random_world_rotation`."""

        world_rot_angle: AngleRange
        """The range that the angle is drawn from, in radians. One number is the largest angle in either direction."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        angle = rng.uniform(*self.settings.world_rot_angle)
        cos = math.cos(angle)
        sin = math.sin(angle)
        return _move_scene(scene, np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]))


@register_augmentation("random_world_scaling")
class Scaling(Step):
    """Scales the scene about the origin, with the boxes' sizes and velocities."""

    class Settings(config.Settings):
        """The keys of `random_world_scaling`."""

        world_scale_range: ScaleRange
        """The range that the factor is drawn from."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        scale = rng.uniform(*self.settings.world_scale_range)
        return _move_scene(scene, np.eye(3) * scale)


@register_augmentation("random_world_translation")
class Translation(Step):
    """Shifts the scene by a normally distributed offset."""

    class Settings(config.Settings):
        """The keys of `random_world_translation`."""

        noise_translate_std: PerAxis
        """The offset's standard deviation along x, y and z, in metres. One number serves all three."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        shift = rng.normal(0, self.settings.noise_translate_std)
        return _move_scene(scene, np.eye(3), shift)


def _move_scene(scene: Scene, linear: Array, shift: Array | float = 0) -> Scene:
    """Map each position p to `linear @ p + shift`. `linear: [3, 3]` keeps angles and the vertical."""
    new_from_old = np.eye(4)
    new_from_old[:3, :3] = linear
    new_from_old[:3, 3] = shift
    return scene.replace_values(
        points=transformed(scene.points, new_from_old),
        boxes=_moved_boxes(scene.boxes, new_from_old, linear),
        cameras=tuple(camera.moved(new_from_old) for camera in scene.cameras),
        **_updated_matrices(scene, _inverse(new_from_old)),
    )


def _inverse(matrix: Array) -> Array:
    """Invert a homogeneous `[4, 4]` whose linear part is a rotation or a flip, times the scale at `[2, 2]`."""
    inverse = np.eye(4)
    inverse[:3, :3] = matrix[:3, :3].T / matrix[2, 2] ** 2
    inverse[:3, 3] = inverse[:3, :3] @ -matrix[:3, 3]
    return inverse


def _moved_boxes(boxes: Array, new_from_old: Array, linear: Array) -> Array:
    """Move the centres, scale the sizes, and turn the headings and velocities. `linear` is the matrix's `[3, 3]`."""
    boxes = transformed(boxes, new_from_old)
    boxes[:, 3:6] *= float(linear[2, 2])
    # A heading is mapped as a direction, which serves a flip as well as a rotation.
    along_x, along_y = linear[:2, :2] @ [np.cos(boxes[:, 6]), np.sin(boxes[:, 6])]
    boxes[:, 6] = np.arctan2(along_y, along_x)
    if boxes.shape[1] > 7:
        boxes[:, 7:9] = boxes[:, 7:9] @ linear[:2, :2].T
    return boxes


def _updated_matrices(scene: Scene, old_from_new: Array) -> dict[str, Array]:
    """Whatever is applied to LiDAR coordinates undoes the move first, and so gives each point the same result."""
    updated = {}
    if scene.ground is not None:
        updated["ground"] = scene.ground @ old_from_new
    for name, matrix in scene.fields.items():
        if declaration_of(name).from_lidar:
            if not isinstance(matrix, np.ndarray) or matrix.shape[-1:] != (4,) or matrix.dtype.kind != "f":
                raise ValueError(f"the field `{name}` is declared from_lidar, so it must be a float array [..., 4]")
            updated[name] = (matrix @ old_from_new).astype(matrix.dtype)  # the same in frames that were not moved
    return updated
