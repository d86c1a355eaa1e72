"""Augmentations of single objects, and the slab dropouts. Nothing checks for collisions afterwards."""

from typing import Annotated, Literal

import numpy as np
from numpy.random import Generator
from pydantic import AfterValidator, Field

from pcdet.config import settings as config
from pcdet.datasets.box_points import first_box
from pcdet.datasets.scene import Scene
from pcdet.datasets.transforms.steps import Step, register_augmentation
from pcdet.datasets.transforms.world_augmentation import AngleRange, ScaleRange, ordered
from pcdet.structures.geometry import Array, rotate_xy

_MARGIN = 0.1  # metres around a box, in x and y, whose points belong to it
_SIDES = {"top": (2, 1), "bottom": (2, -1), "left": (1, 1), "right": (1, -1)}  # axis and sign
Share = Annotated[float, Field(ge=0, le=1)]


def object_points(scene: Scene, margin: float = _MARGIN) -> tuple[Array, Array]:
    """The rows of the points that lie in a box, and the first such box of each."""
    owners = first_box(scene.points, scene.boxes, margin)
    rows = np.flatnonzero(owners >= 0)
    return rows, owners[rows]


def _draw(rng: Generator, bounds: tuple[float, float], *shape: int) -> Array:
    return rng.uniform(bounds[0], bounds[1], shape)


def _moved(
    scene: Scene, *, shifts: Array | None = None, angles: Array | None = None, scales: Array | None = None
) -> Scene:
    """Each box and its points, about the box's centre. The arguments have a row for each box."""
    (rows, owners), points, boxes = object_points(scene), scene.points.copy(), scene.boxes.copy()
    offsets = points[rows, :3] - boxes[owners, :3]
    if shifts is not None:
        boxes[:, :3] += shifts
    if angles is not None:
        boxes[:, 6] += angles
        if boxes.shape[1] > 7:
            boxes[:, 7:9] = rotate_xy(boxes[:, 7:9], angles)
        offsets[:, :2] = rotate_xy(offsets[:, :2], angles[owners])
    if scales is not None:
        boxes[:, 3:6] *= scales[:, None]
        offsets *= scales[owners, None]
    points[rows, :3] = boxes[owners, :3] + offsets
    return scene.replace(points=points, boxes=boxes)


@register_augmentation("random_local_translation")
class ObjectTranslation(Step):
    class Settings(config.Settings):
        local_translation_range: Annotated[tuple[float, float], AfterValidator(ordered)]
        along_axis_list: tuple[Literal["x", "y", "z"], ...]

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        moving = [axis in self.settings.along_axis_list for axis in "xyz"]
        return _moved(scene, shifts=_draw(rng, self.settings.local_translation_range, len(scene.boxes), 3) * moving)


@register_augmentation("random_local_rotation")
class ObjectRotation(Step):
    class Settings(config.Settings):
        local_rot_angle: AngleRange

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        return _moved(scene, angles=_draw(rng, self.settings.local_rot_angle, len(scene.boxes)))


@register_augmentation("random_local_scaling")
class ObjectScaling(Step):
    class Settings(config.Settings):
        local_scale_range: ScaleRange

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        return _moved(scene, scales=_draw(rng, self.settings.local_scale_range, len(scene.boxes)))


class SlabSettings(config.Settings):
    intensity_range: Annotated[tuple[Share, Share], AfterValidator(ordered)]  # the share that is cut off
    direction: tuple[Literal["top", "bottom", "left", "right"], ...]


@register_augmentation("random_world_frustum_dropout")
class WorldSlabDropout(Step):
    """Cuts a share of the points' extent off each listed side, with the boxes that are centred in it."""

    Settings = SlabSettings

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        for axis, sign in map(_SIDES.__getitem__, self.settings.direction):
            if len(outward := sign * scene.points[:, axis]):
                limit = outward.max() - rng.uniform(*self.settings.intensity_range) * np.ptp(outward)
                scene = scene.keep_points(outward <= limit).keep_boxes(sign * scene.boxes[:, axis] <= limit)
        return scene


@register_augmentation("random_local_frustum_dropout")
class ObjectSlabDropout(Step):
    """Cuts a share of each box's height or width off its points, along the world's axes. The boxes stay."""

    Settings = SlabSettings

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        (rows, owners), kept = object_points(scene), np.ones(len(scene.points), bool)
        for axis, sign in map(_SIDES.__getitem__, self.settings.direction):
            shares = _draw(rng, self.settings.intensity_range, len(scene.boxes))
            limits = sign * scene.boxes[:, axis] + (0.5 - shares) * scene.boxes[:, 3 + axis]
            kept[rows] &= sign * scene.points[rows, axis] < limits[owners]
        return scene.keep_points(kept)
