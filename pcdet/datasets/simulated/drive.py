"""A short drive through a random street. The ego vehicle, which carries the sensor, moves, and so do some other cars.

A pose is x, y and heading, in metres and radians.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pcdet.datasets.simulated.lidar import ALL_AROUND, Scan, scan
from pcdet.datasets.simulated.street import random_street
from pcdet.structures.geometry import Array, rotate_xy

EGO_FROM_SENSOR = np.array([0.9, 0.0, -math.pi / 2])  # as in nuScenes, the sensor's x points right
SENSOR_HEIGHT = 1.73  # metres
_SECONDS_PER_SCAN = 0.1


class Moment(NamedTuple):
    """One scan of a drive, and where everything was at that time."""

    seconds: float  # since the first scan
    scan: Scan  # in the sensor's frame
    world_from_ego: Array  # a pose
    cars: Array  # [M, 7], in the world's frame; the same cars at every moment
    is_moving: Array  # [M] bool


def drive(rng: Generator, scan_count: int) -> Iterator[Moment]:
    """Draw a street and a place in the world, and scan while driving. The street's frame is the first scan's."""
    street = random_street(rng, widest_bearing=math.pi, level=True)
    speeds = rng.uniform(1, 3, len(street.cars))  # metres per second
    is_moving = rng.random(len(street.cars)) < 0.5
    speeds *= is_moving
    world_from_start = np.array([*rng.uniform(300, 1500, 2), rng.uniform(-3, 3)])
    ego_speed, ego_turn_rate = rng.uniform([1, -0.1], [3, 0.1])

    sensor_from_ego = _inverse(EGO_FROM_SENSOR)
    world_from_street = _compose(world_from_start, EGO_FROM_SENSOR)
    for number in range(scan_count):
        seconds = number * _SECONDS_PER_SCAN
        start_from_ego = np.array([ego_speed * seconds, 0, ego_turn_rate * seconds])
        street_from_sensor = _compose(_compose(sensor_from_ego, start_from_ego), EGO_FROM_SENSOR)
        world_from_ego = _compose(_compose(world_from_street, street_from_sensor), sensor_from_ego)

        street_now = street.after(speeds * seconds)
        scanned = scan(street_now.seen_from(street_from_sensor), rng, ALL_AROUND)
        yield Moment(seconds, scanned, world_from_ego, _in_world(street_now.cars, world_from_street), is_moving)


def _compose(outer: Array, inner: Array) -> Array:
    """The pose `a_from_c`, from `a_from_b` and `b_from_c`."""
    return np.append(outer[:2] + rotate_xy(inner[:2], outer[2]), outer[2] + inner[2])


def _inverse(pose: Array) -> Array:
    return np.append(rotate_xy(-pose[:2], -pose[2]), -pose[2])


def _in_world(boxes: Array, world_from_street: Array) -> Array:
    """The world's z counts from the road, and the street's from the sensor."""
    moved = boxes.copy()
    pose_columns = [0, 1, 6]
    for box in moved:
        box[pose_columns] = _compose(world_from_street, box[pose_columns])
    moved[:, 2] += SENSOR_HEIGHT
    return moved
