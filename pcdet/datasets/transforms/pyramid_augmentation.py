"""SE-SSD's augmentation (Zheng et al., 2021). A box is six pyramids, each made of a face and the centre."""

import numpy as np
from numpy.random import Generator
from pydantic import NonNegativeInt

from pcdet.config import settings as config
from pcdet.datasets.scene import Scene
from pcdet.datasets.transforms.object_augmentation import Share, object_points
from pcdet.datasets.transforms.steps import Step, register_augmentation
from pcdet.structures.geometry import Array, rotate_xy

_FACES = 6


@register_augmentation("random_local_pyramid_aug")
class Pyramids(Step):
    """Drops, thins or swaps one pyramid of an object. An object that one of these chooses is spared the later ones."""

    class Settings(config.Settings):
        drop_prob: Share
        sparsify_prob: Share
        sparsify_max_num: NonNegativeInt
        swap_prob: Share
        swap_max_num: NonNegativeInt  # both pyramids must hold more

    def __call__(self, scene: Scene, rng: Generator) -> Scene:
        settings, count = self.settings, len(scene.boxes)
        rows, owners = object_points(scene, margin=0)
        relative = _into_box(scene.points[rows, :3], scene.boxes[owners])
        faces = np.hstack([relative, -relative]).argmax(1)
        chances, chosen_faces = rng.random((3, count)), rng.integers(_FACES, size=count)
        dropped = chances[0] < settings.drop_prob
        thinned = ~dropped & (chances[1] < settings.sparsify_prob)

        points, kept = scene.points.copy(), np.ones(len(scene.points), bool)
        for box in np.flatnonzero(dropped | thinned):
            members = rng.permutation(rows[(owners == box) & (faces == chosen_faces[box])])
            kept[members[0 if dropped[box] else settings.sparsify_max_num :]] = False

        sizes = np.bincount(owners * _FACES + faces, minlength=count * _FACES).reshape(count, _FACES)
        available = (sizes > settings.swap_max_num) & ~(dropped | thinned)[:, None]
        for box in np.flatnonzero(chances[2] < settings.swap_prob):
            partners = np.argwhere(available & available[box] & (np.arange(count) != box)[:, None])
            if len(partners):
                other, face = rng.choice(partners)
                available[[box, other], face] = False
                ours, theirs = ((owners == own) & (faces == face) for own in (box, other))
                for leaving, replaced, target in ((ours, theirs, other), (theirs, ours, box)):
                    points[rows[leaving], :3] = _out_of_box(relative[leaving], scene.boxes[target])
                    points[rows[leaving], 3:4] = _rescaled(
                        *(scene.points[rows[own], 3:4] for own in (leaving, replaced))
                    )
        return scene.replace(points=points).keep_points(kept)


def _into_box(xyz: Array, boxes: Array) -> Array:
    """In the box's own axes, in units of its size."""
    offsets = xyz - boxes[:, :3]
    return np.column_stack([rotate_xy(offsets[:, :2], -boxes[:, 6]), offsets[:, 2]]) / boxes[:, 3:6]


def _out_of_box(relative: Array, box: Array) -> Array:
    offsets = relative * box[3:6]
    return np.column_stack([rotate_xy(offsets[:, :2], box[6]), offsets[:, 2]]) + box[:3]


def _rescaled(intensity: Array, like: Array) -> Array:
    return like.min(0) + (intensity - intensity.min(0)) / np.ptp(intensity, axis=0).clip(min=1e-6) * np.ptp(
        like, axis=0
    )
