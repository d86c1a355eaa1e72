"""Augmentations that move single objects: each box with its points. Nothing checks for collisions afterwards."""

from typing import Literal

from numpy.random import Generator

from pcdet.config import settings as config
from pcdet.datasets.box_points import object_points
from pcdet.datasets.scene import Scene
from pcdet.datasets.transforms.ranges import AngleRange, DistanceRange, ScaleRange
from pcdet.datasets.transforms.steps import Step, register_augmentation
from pcdet.structures.geometry import Array, rotate_xy

OBJECT_MARGIN = 0.1  # metres around a box, in x and y, whose points belong to it


@register_augmentation("random_local_translation")
class ObjectTranslation(Step):
    """Shifts each object by an offset of its own."""

    moves_objects = True

    class Settings(config.Settings):
        """The keys of `random_local_translation`."""

        local_translation_range: DistanceRange
        """The range that the offset along each axis is drawn from, in metres."""
        along_axis_list: tuple[Literal["x", "y", "z"], ...]
        """The axes along which objects move."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        low, high = self.settings.local_translation_range
        shifts = rng.uniform(low, high, (len(scene.boxes), 3))
        is_listed = [axis in self.settings.along_axis_list for axis in "xyz"]
        return _move_objects(scene, shifts=shifts * is_listed)


@register_augmentation("random_local_rotation")
class ObjectRotation(Step):
    """Turns each object, and its velocity, about the vertical axis through its centre."""

    moves_objects = True

    class Settings(config.Settings):
        """The keys of `random_local_rotation`."""

        local_rot_angle: AngleRange
        """The range that each angle is drawn from, in radians. One number is the largest angle in either direction."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        low, high = self.settings.local_rot_angle
        return _move_objects(scene, angles=rng.uniform(low, high, len(scene.boxes)))


@register_augmentation("random_local_scaling")
class ObjectScaling(Step):
    """Scales each object about its centre."""

    moves_objects = True

    class Settings(config.Settings):
        """The keys of `random_local_scaling`."""

        local_scale_range: ScaleRange
        """The range that each factor is drawn from."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        low, high = self.settings.local_scale_range
        return _move_objects(scene, scales=rng.uniform(low, high, len(scene.boxes)))


def _move_objects(
    scene: Scene, *, shifts: Array | None = None, angles: Array | None = None, scales: Array | None = None
) -> Scene:
    """Move each box and its points about the box's centre, by `shifts: [M, 3]`, `angles: [M]` or `scales: [M]`."""
    rows, box_indices = object_points(scene.points, scene.boxes, OBJECT_MARGIN)
    points = scene.points.copy()
    boxes = scene.boxes.copy()
    offsets = points[rows, :3] - boxes[box_indices, :3]
    if shifts is not None:
        boxes[:, :3] += shifts
    if angles is not None:
        boxes[:, 6] += angles
        if boxes.shape[1] > 7:
            boxes[:, 7:9] = rotate_xy(boxes[:, 7:9], angles)
        offsets[:, :2] = rotate_xy(offsets[:, :2], angles[box_indices])
    if scales is not None:
        boxes[:, 3:6] *= scales[:, None]
        offsets *= scales[box_indices, None]
    points[rows, :3] = boxes[box_indices, :3] + offsets
    return scene.replace_values(points=points, boxes=boxes)
