"""Makes MSMDFusion's virtual points from a camera's 2D detections (multi-depth unprojection; Jiao et al., 2023).

A pixel has no depth of its own, and the scan point nearest to it in the image may lie on something else. So each of a
few *seed* pixels of a detection is lifted to the depths of several near points, of which one is likely to be right.
"""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from pcdet.datasets.cameras.settings import VirtualPointSettings
from pcdet.errors import DataError
from pcdet.structures import Camera, Detection2D
from pcdet.structures.cameras import LiftedPoints, inside_image
from pcdet.structures.geometry import Array


def lifted_channels(class_names: Sequence[str]) -> int:
    """A lifted point has x, y and z, a one-hot value for each class, a score and a time lag."""
    return 3 + len(class_names) + 2


def lift(
    camera: Camera, xyz: Array, class_names: Sequence[str], settings: VirtualPointSettings, rng: Generator
) -> LiftedPoints:
    """Lift a camera's detections.

    Args:
        camera: With its image as it is stored, and its `detections`.
        xyz: `[N, 3]`, the scan that was taken with the image.
        class_names: The classes to detect.
        settings: How many seeds and depths to take.
        rng: Draws the seeds.

    Returns:
        The virtual points, and then the scan's points that lie in a detection. One that holds none gives nothing.

    Raises:
        DataError: If a detection is of no class, or its mask is not of the image's size.
    """
    assert isinstance(camera.image, np.ndarray)
    height, width, _ = camera.image.shape
    projected = camera.project(xyz)
    projected = projected[inside_image(projected, width, height)]
    _, first_rows = np.unique(projected, axis=0, return_index=True)  # where a recording begins, its first scan repeats
    projected = projected[np.sort(first_rows)]
    columns, rows = projected[:, :2].astype(int).T
    is_free = np.ones(len(projected), bool)

    virtual = []
    real = []
    for detection in sorted(camera.detections or (), key=_precedence):
        label = _label(detection, class_names)
        mask = _mask(detection, width, height, settings.box_share)
        is_held = mask[rows, columns] & is_free
        is_free &= ~is_held
        if is_held.any():
            held = projected[is_held]
            real.append(_table(held, is_real=True, label=label))
            virtual.append(_table(_seeds_at_depths(mask, held, settings, rng), is_real=False, label=label))

    no_rows = np.zeros((0, 4 + len(class_names) + 2))
    pixels, labels = np.hsplit(np.concatenate([no_rows, *virtual, *real]), [4])
    points = np.column_stack([camera.unproject(pixels[:, :3]), labels])
    return LiftedPoints(points.astype(np.float32), pixels.astype(np.float32), camera.image_from_lidar)


def _precedence(detection: Detection2D) -> float:
    """A point goes to the first mask that holds it, or else to the smallest box, since large ones hold much else."""
    if detection.mask is not None:
        return -1
    left, top, right, bottom = detection.box
    return (right - left) * (bottom - top)


def _label(detection: Detection2D, class_names: Sequence[str]) -> Array:
    """The one-hot class, the score, and a time lag of 0."""
    if detection.name not in class_names:
        raise DataError(f"a 2D detection is of the class {detection.name}", fix=f"use one of {', '.join(class_names)}")
    one_hot = [name == detection.name for name in class_names]
    return np.array([*one_hot, detection.score, 0], float)


def _mask(detection: Detection2D, width: int, height: int, box_share: float) -> Array:
    """bool `[height, width]`: the detection's own, or the middle of its box."""
    if detection.mask is not None:
        if detection.mask.shape != (height, width):
            problem = f"a 2D detection's mask is {list(detection.mask.shape)}, and its image [{height}, {width}]"
            raise DataError(problem, fix="give masks over the whole image")
        return detection.mask.astype(bool, copy=False)
    corners = np.reshape(detection.box, (2, 2))
    centre = corners.mean(0)
    low, high = (centre + (corners - centre) * box_share).clip(0, [width, height])
    mask = np.zeros((height, width), bool)
    mask[int(low[1]) : int(np.ceil(high[1])), int(low[0]) : int(np.ceil(high[0]))] = True
    return mask


def _seeds_at_depths(mask: Array, held: Array, settings: VirtualPointSettings, rng: Generator) -> Array:
    """`[seeds * depths, 3]`: u, v and depth. `held: [K, 3]` has those of the scan's points in the mask."""
    pixels = np.flatnonzero(mask)
    chosen = rng.choice(pixels, min(settings.seeds, len(pixels)), replace=False)
    chosen = np.pad(chosen, (0, settings.seeds - len(chosen)), mode="edge")
    rows, columns = np.unravel_index(chosen, mask.shape)
    seeds = np.column_stack([columns, rows])

    distances = np.square(seeds[:, None] - np.floor(held[:, :2])).sum(2)
    nearest = distances.argsort(1, kind="stable")[:, : settings.depths]
    return np.column_stack([seeds.repeat(nearest.shape[1], axis=0), held[nearest.ravel(), 2]])


def _table(pixels: Array, is_real: bool, label: Array) -> Array:
    return np.column_stack([pixels, np.tile([is_real, *label], (len(pixels), 1))])
