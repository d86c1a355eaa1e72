"""A random street: cars and clutter on a road, built from upright boxes in the LiDAR frame."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator

from pcdet.ops import boxes_iou_bev
from pcdet.structures.geometry import Array, rotate_xy

CLUTTER = -1
_SENSOR_HEIGHT = 1.73  # metres
_NEAREST, _FARTHEST = 5.0, 32.0  # metres
_GAP = 0.5  # metres between objects
# For each kind of clutter: the smallest and the largest size, and the most in a scene.
_CLUTTER = {
    "pole": ((0.15, 0.15, 2.5), (0.4, 0.4, 5.0), 6),
    "bush or bin": ((0.5, 0.5, 0.6), (2.0, 1.6, 1.6), 6),
    "wall": ((4.0, 0.2, 1.0), (12.0, 0.5, 3.0), 2),
    "shed": ((2.5, 2.2, 2.2), (6.0, 3.0, 3.0), 1),
}


@dataclass(frozen=True)
class Street:
    ground: Array  # [4]: a x + b y + z + d = 0
    cars: Array  # [M, 7]
    solids: Array  # [S, 7]: what the rays hit
    owners: Array  # [S]: each solid's car, or CLUTTER
    reflectances: Array  # [S]

    def after(self, metres: Array) -> "Street":
        """Each car has driven that far ahead."""
        shifts = np.zeros((len(self.cars) + 1, 7))  # the last is the clutter's
        shifts[:-1, :2] = rotate_xy(np.column_stack([metres, 0 * metres]), self.cars[:, 6])
        return replace(self, cars=self.cars + shifts[:-1], solids=self.solids + shifts[self.owners])

    def seen_from(self, pose: Array) -> "Street":
        """In the frame of a sensor at `pose`: x, y, heading. The ground must be level."""

        def moved(boxes: Array) -> Array:
            return np.column_stack([rotate_xy(boxes[:, :2] - pose[:2], -pose[2]), boxes[:, 2:6], boxes[:, 6] - pose[2]])

        return replace(self, cars=moved(self.cars), solids=moved(self.solids))


def random_street(rng: Generator, widest_bearing: float = 0.65, level: bool = False) -> Street:
    """Cars stand within `widest_bearing` radians of +x."""
    ground = np.array([*rng.normal(0, 0.006, 2) * (not level), 1, _SENSOR_HEIGHT + rng.normal(0, 0.04)])
    road_heading, placed = rng.normal(0, 0.25), np.zeros((0, 7))

    def place(size: Array, heading: float, bearing_limit: float) -> Array | None:
        nonlocal placed
        x, y = rotate_xy(
            np.array([rng.uniform(_NEAREST + size[0] / 2, _FARTHEST), 0]), rng.uniform(-1, 1) * bearing_limit
        )
        box = np.array([[x, y, size[2] / 2 - ground @ [x, y, 0, 1], *size, heading]])
        widened = box + [0, 0, 0, 2 * _GAP, 2 * _GAP, 0, 0]  # noqa: RUF005  (an array)
        if boxes_iou_bev(torch.from_numpy(widened), torch.from_numpy(placed)).any():
            return None
        placed = np.concatenate([placed, box])
        return box[0]

    for _ in range(rng.integers(5, 13)):
        along_road = road_heading + math.pi * rng.integers(2) + rng.normal(0, 0.08)
        heading = along_road if rng.random() < 0.7 else rng.uniform(-math.pi, math.pi)
        place(rng.normal([4.0, 1.68, 1.52], [0.3, 0.07, 0.08]), heading, widest_bearing)
    cars = placed
    for smallest, largest, most in _CLUTTER.values():
        for _ in range(rng.integers(most + 1)):
            place(rng.uniform(smallest, largest), road_heading + rng.normal(0, 0.2), 1.2 * widest_bearing)
    solids = np.concatenate([*map(_car_solids, cars), placed[len(cars) :]])
    owners = np.concatenate([np.arange(len(cars)).repeat(2), np.full(len(placed) - len(cars), CLUTTER)])
    return Street(ground, cars, solids, owners, rng.uniform(0.1, 0.9, len(solids)))


def _car_solids(car: Array) -> Array:
    """A body above the wheels, and a cabin set back from the bonnet, which shows where the front is."""
    size, heading = car[3:6], car[6]
    offsets, scales = np.array([[0, 0, -0.14], [-0.12, 0, 0.29]]), np.array([[1, 1, 0.44], [0.55, 0.88, 0.42]])
    centres = offsets * size
    centres[:, :2] = rotate_xy(centres[:, :2], heading)
    return np.column_stack([car[:3] + centres, scales * size, [heading, heading]])
