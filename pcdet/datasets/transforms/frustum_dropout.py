"""Augmentations that cut a slab off the scene, or off each object. OpenPCDet calls them frustum dropout."""

from typing import Literal

import numpy as np
from numpy.random import Generator

from pcdet.config import settings as config
from pcdet.datasets.box_points import object_points
from pcdet.datasets.scene import Scene
from pcdet.datasets.transforms.object_augmentation import OBJECT_MARGIN
from pcdet.datasets.transforms.ranges import ShareRange
from pcdet.datasets.transforms.steps import Step, register_augmentation

_SIDES = {"top": (2, 1), "bottom": (2, -1), "left": (1, 1), "right": (1, -1)}  # the axis, and the outward sign


class FrustumDropoutSettings(config.Settings):
    """The keys of `random_world_frustum_dropout` and `random_local_frustum_dropout`."""

    intensity_range: ShareRange
    """The range, within 0 to 1, of the share of the height or width that is cut off."""
    direction: tuple[Literal["top", "bottom", "left", "right"], ...]
    """The sides to cut from, one after the other. Left is +y."""


@register_augmentation("random_world_frustum_dropout")
class WorldFrustumDropout(Step):
    """Cuts a share of the points' extent off each listed side, with the boxes that are centred in it."""

    Settings = FrustumDropoutSettings

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        for side in self.settings.direction:
            if len(scene.points) == 0:
                break
            axis, sign = _SIDES[side]
            outward = sign * scene.points[:, axis]
            share = rng.uniform(*self.settings.intensity_range)
            limit = outward.max() - share * np.ptp(outward)
            scene = scene.keep_points(outward <= limit)
            scene = scene.keep_boxes(sign * scene.boxes[:, axis] <= limit)
        return scene


@register_augmentation("random_local_frustum_dropout")
class ObjectFrustumDropout(Step):
    """Cuts a share of each box's height or width off its points, along the world's axes. The boxes stay."""

    Settings = FrustumDropoutSettings

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        rows, box_indices = object_points(scene.points, scene.boxes, OBJECT_MARGIN)
        low, high = self.settings.intensity_range
        kept = np.ones(len(scene.points), bool)
        for side in self.settings.direction:
            axis, sign = _SIDES[side]
            shares = rng.uniform(low, high, len(scene.boxes))
            limits = sign * scene.boxes[:, axis] + (0.5 - shares) * scene.boxes[:, 3 + axis]
            kept[rows] &= sign * scene.points[rows, axis] < limits[box_indices]
        return scene.keep_points(kept)
