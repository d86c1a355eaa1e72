"""The shape-aware augmentation of SE-SSD (Zheng et al., 2021).

A box is six pyramids, each made of one face and the centre. Emptying one imitates occlusion, thinning one imitates
distance, and swapping one between two objects makes a new shape.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from pydantic import NonNegativeInt

from pcdet.config import settings as config
from pcdet.datasets.box_points import object_points
from pcdet.datasets.scene import Scene
from pcdet.datasets.transforms.ranges import Share
from pcdet.datasets.transforms.steps import Step, register_augmentation
from pcdet.structures.geometry import Array, rotate_xy

_FACES = 6


class _ObjectPoints(NamedTuple):
    """The K points of a scene that lie in a box."""

    rows: Array  # [K]: in the scene's points
    box_indices: Array  # [K]
    faces: Array  # [K]: whose pyramid the point is in, in the order +x, +y, +z, -x, -y, -z of the box
    in_box: Array  # [K, 3]: the position along the box's axes, in units of its size

    @staticmethod
    def of(scene: Scene) -> "_ObjectPoints":
        rows, box_indices = object_points(scene.points, scene.boxes)
        in_box = _into_box(scene.points[rows, :3], scene.boxes[box_indices])
        faces = np.hstack([in_box, -in_box]).argmax(axis=1)
        return _ObjectPoints(rows, box_indices, faces, in_box)

    def in_pyramid(self, box: int, face: int) -> Array:
        """`[K]` bool."""
        return (self.box_indices == box) & (self.faces == face)

    def pyramid_sizes(self, box_count: int) -> Array:
        """`[M, 6]`: the points in each pyramid."""
        pyramids = self.box_indices * _FACES + self.faces
        return np.bincount(pyramids, minlength=box_count * _FACES).reshape(box_count, _FACES)


@register_augmentation("random_local_pyramid_aug")
class PyramidAugmentation(Step):
    """Drops, thins or swaps one pyramid of an object. An object that one of these chooses is spared the later ones.

    A swapped point takes its rows of the per-point fields along, unchanged, to the other object.
    """

    class Settings(config.Settings):
        """The keys of `random_local_pyramid_aug`."""

        drop_prob: Share
        """The chance that an object loses all points of one pyramid."""
        sparsify_prob: Share
        """The chance that one pyramid of an object is thinned."""
        sparsify_max_num: NonNegativeInt
        """The most points that a thinned pyramid keeps."""
        swap_prob: Share
        """The chance that an object swaps one pyramid with the same pyramid of another object."""
        swap_max_num: NonNegativeInt
        """Two pyramids are swapped only if both hold more points than this."""

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        box_count = len(scene.boxes)
        objects = _ObjectPoints.of(scene)
        drop_draws, thin_draws, swap_draws = rng.random((3, box_count))
        chosen_faces = rng.integers(_FACES, size=box_count)
        dropped = drop_draws < self.settings.drop_prob
        dropped_or_thinned = dropped | (thin_draws < self.settings.sparsify_prob)

        kept = np.ones(len(scene.points), bool)
        for box in np.flatnonzero(dropped_or_thinned).tolist():
            shuffled_rows = rng.permutation(objects.rows[objects.in_pyramid(box, chosen_faces[box])])
            if dropped[box]:
                kept[shuffled_rows] = False
            else:
                kept[shuffled_rows[self.settings.sparsify_max_num :]] = False

        swappable = objects.pyramid_sizes(box_count) > self.settings.swap_max_num
        swappable[dropped_or_thinned] = False
        swapping_boxes = np.flatnonzero(swap_draws < self.settings.swap_prob)
        points = _swap_pyramids(scene, objects, swapping_boxes, swappable, rng)
        return scene.replace_values(points=points).keep_points(kept)


def _swap_pyramids(scene: Scene, objects: _ObjectPoints, boxes: Array, swappable: Array, rng: Generator) -> Array:
    """The scene's points after each of `boxes` has swapped a pyramid. `swappable: [M, 6]` is used up on the way."""
    points = scene.points.copy()
    for box in boxes:
        is_other_box = np.arange(len(scene.boxes)) != box
        partners = np.argwhere(swappable & swappable[box] & is_other_box[:, None])
        if len(partners) == 0:
            continue
        other_box, face = rng.choice(partners)
        swappable[[box, other_box], face] = False
        for origin, target in ((box, other_box), (other_box, box)):
            moving = objects.in_pyramid(origin, face)
            moving_rows = objects.rows[moving]
            replaced_rows = objects.rows[objects.in_pyramid(target, face)]
            points[moving_rows, :3] = _out_of_box(objects.in_box[moving], scene.boxes[target])
            points[moving_rows, 3:4] = _rescaled(scene.points[moving_rows, 3:4], scene.points[replaced_rows, 3:4])
    return points


def _into_box(xyz: Array, boxes: Array) -> Array:
    """Each of `xyz: [K, 3]` along the axes of its row of `boxes`, from the centre, in units of the size."""
    offsets = xyz - boxes[:, :3]
    along_box = rotate_xy(offsets[:, :2], -boxes[:, 6])
    return np.column_stack([along_box, offsets[:, 2]]) / boxes[:, 3:6]


def _out_of_box(in_box: Array, box: Array) -> Array:
    """The inverse of `_into_box`, for one box."""
    offsets = in_box * box[3:6]
    along_world = rotate_xy(offsets[:, :2], box[6])
    return np.column_stack([along_world, offsets[:, 2]]) + box[:3]


def _rescaled(intensities: Array, like: Array) -> Array:
    """Stretch `intensities` over the range of `like`, so that a swapped pyramid does not stand out from its object."""
    shares = (intensities - intensities.min(axis=0)) / np.ptp(intensities, axis=0).clip(min=1e-6)
    return like.min(axis=0) + shares * np.ptp(like, axis=0)
