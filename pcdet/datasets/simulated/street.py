"""A random street: cars and clutter on a road, built from upright boxes in the LiDAR frame."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from pcdet.ops import boxes_iou_bev
from pcdet.structures.geometry import Array, rotate_xy

CLUTTER = -1  # in place of a car's index

# In metres.
_SENSOR_HEIGHT = 1.73
_NEAREST = 5.0
_FARTHEST = 32.0
_GAP = 0.5  # between objects
_MEAN_CAR_SIZE = (4.0, 1.68, 1.52)
_CAR_SIZE_DEVIATION = (0.3, 0.07, 0.08)

_SHARE_ALONG_ROAD = 0.7  # of the cars; the others point anywhere

# A car's body and cabin, in units of the car's size.
_PART_CENTRES = np.array([[0, 0, -0.14], [-0.12, 0, 0.29]])
_PART_SIZES = np.array([[1, 1, 0.44], [0.55, 0.88, 0.42]])


class _ClutterKind(NamedTuple):
    smallest: tuple[float, float, float]
    largest: tuple[float, float, float]
    most_in_a_scene: int


_CLUTTER_KINDS = {
    "pole": _ClutterKind((0.15, 0.15, 2.5), (0.4, 0.4, 5.0), 6),
    "bush or bin": _ClutterKind((0.5, 0.5, 0.6), (2.0, 1.6, 1.6), 6),
    "wall": _ClutterKind((4.0, 0.2, 1.0), (12.0, 0.5, 3.0), 2),
    "shed": _ClutterKind((2.5, 2.2, 2.2), (6.0, 3.0, 3.0), 1),
}


@dataclass(frozen=True)
class Street:
    """The cars' labels, and the solid boxes that a sensor's rays can hit."""

    ground: Array  # [4]: a x + b y + z + d = 0
    cars: Array  # [M, 7]
    solids: Array  # [S, 7]
    car_indices: Array  # [S]: each solid's car, or CLUTTER
    reflectances: Array  # [S]

    def after(self, metres: Array) -> "Street":
        """The street once each car has driven ahead by its entry of `metres: [M]`."""
        shifts = np.zeros((len(self.cars) + 1, 7))  # CLUTTER indexes the last row, which stays zero
        ahead = np.column_stack([metres, 0 * metres])
        shifts[:-1, :2] = rotate_xy(ahead, self.cars[:, 6])
        return replace(self, cars=self.cars + shifts[:-1], solids=self.solids + shifts[self.car_indices])

    def shifted(self, offset: Array) -> "Street":
        """The whole street, moved by `offset: [3]`."""
        shift = np.pad(offset, (0, 4))
        ground = self.ground - [0, 0, 0, self.ground[:3] @ offset]
        return replace(self, ground=ground, cars=self.cars + shift, solids=self.solids + shift)

    def seen_from(self, pose: Array) -> "Street":
        """The street in the frame of a sensor at `pose`: x, y, heading. The ground must be level."""
        return replace(self, cars=_relative_to(pose, self.cars), solids=_relative_to(pose, self.solids))


def random_street(rng: Generator, widest_bearing: float = 0.65, level: bool = False) -> Street:
    """Draw a street whose cars stand within `widest_bearing` radians of +x. Unless `level`, the road has a slope."""
    slope = rng.normal(0, 0.006, 2)
    if level:
        slope *= 0
    ground = np.array([*slope, 1, _SENSOR_HEIGHT + rng.normal(0, 0.04)])
    road_heading = rng.normal(0, 0.25)

    boxes = np.zeros((0, 7))
    for _ in range(rng.integers(5, 13)):
        heading = _car_heading(rng, road_heading)
        size = rng.normal(_MEAN_CAR_SIZE, _CAR_SIZE_DEVIATION)
        boxes = _add_if_free(boxes, _box_on_road(rng, ground, size, heading, widest_bearing))
    cars = boxes

    for kind in _CLUTTER_KINDS.values():
        for _ in range(rng.integers(kind.most_in_a_scene + 1)):
            size = rng.uniform(kind.smallest, kind.largest)
            heading = road_heading + rng.normal(0, 0.2)
            boxes = _add_if_free(boxes, _box_on_road(rng, ground, size, heading, 1.2 * widest_bearing))
    clutter = boxes[len(cars) :]

    solids = np.concatenate([*map(_car_solids, cars), clutter])
    car_indices = np.concatenate([np.arange(len(cars)).repeat(len(_PART_SIZES)), np.full(len(clutter), CLUTTER)])
    return Street(ground, cars, solids, car_indices, reflectances=rng.uniform(0.1, 0.9, len(solids)))


def _car_heading(rng: Generator, road_heading: float) -> float:
    along_road = road_heading + math.pi * rng.integers(2) + rng.normal(0, 0.08)
    if rng.random() < _SHARE_ALONG_ROAD:
        return float(along_road)
    return rng.uniform(-math.pi, math.pi)


def _box_on_road(rng: Generator, ground: Array, size: Array, heading: float, widest_bearing: float) -> Array:
    """A box `[7]` that stands on the road, at a random distance and bearing."""
    distance = rng.uniform(_NEAREST + size[0] / 2, _FARTHEST)
    bearing = rng.uniform(-1, 1) * widest_bearing
    x, y = rotate_xy(np.array([distance, 0]), bearing)
    z = size[2] / 2 - ground @ [x, y, 0, 1]
    return np.array([x, y, z, *size, heading])


def _add_if_free(boxes: Array, box: Array) -> Array:
    """`boxes: [N, 7]`, followed by `box` unless that comes too near to one of them."""
    widened = box[None].copy()
    widened[:, 3:5] += 2 * _GAP
    if boxes_iou_bev(torch.from_numpy(widened), torch.from_numpy(boxes)).any():
        return boxes
    return np.concatenate([boxes, box[None]])


def _car_solids(car: Array) -> Array:
    """A body above the wheels, and a cabin set back from the bonnet, which shows where the front is."""
    size = car[3:6]
    heading = car[6]
    offsets = _PART_CENTRES * size
    offsets[:, :2] = rotate_xy(offsets[:, :2], heading)
    return np.column_stack([car[:3] + offsets, _PART_SIZES * size, [heading, heading]])


def _relative_to(pose: Array, boxes: Array) -> Array:
    xy = rotate_xy(boxes[:, :2] - pose[:2], -pose[2])
    return np.column_stack([xy, boxes[:, 2:6], boxes[:, 6] - pose[2]])
