"""One labelled frame of the town."""

import math
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pcdet.datasets.town import streets, vehicles
from pcdet.datasets.town.parts import Thing
from pcdet.datasets.town.plan import Plan, Pose
from pcdet.datasets.town.ray_casting import GROUND, NO_RETURN, cast
from pcdet.datasets.town.sensors import Sensor, random_sensor
from pcdet.structures.geometry import Array, wrap_angle

REACH = 70.0  # metres
LEAST_HITS = 4  # an object with fewer gets no label

_OFF_CENTRE_SHARE = 0.08  # of the scans, whose origin is not below the sensor, as when it is the scan's middle
_STRAY_SHARE = 0.001  # of the returns, at most, that come from dust or from a reflection


class TownScan(NamedTuple):
    """A frame whose ground is near z = 0 below the sensor.

    Attributes:
        points: float32 `[N, 3]`.
        boxes: float32 `[M, 7]`.
        names: `[M]`: `car`, which includes vans, `truck`, `bus`, `pedestrian` or `cyclist`.
    """

    points: Array
    boxes: Array
    names: Array


def random_scan(rng: Generator, field_of_view: float = 2 * math.pi) -> TownScan:
    """Draw a sensor and a scene, and scan it within `field_of_view` radians, centred on +x."""
    sensor = random_sensor(rng, field_of_view)
    plan = Plan(Random(int(rng.integers(1 << 62))), REACH, field_of_view)
    _add_carrier(plan, sensor)
    streets.fill(plan)

    parts, owners = plan.parts()
    rays, ranges, sources = cast(sensor, parts, REACH, rng)
    is_returned = _is_returned(ranges, sources, rng)
    ranges = (ranges + sensor.range_errors)[is_returned]
    sources = sources[is_returned]
    is_stray = rng.random(len(ranges)) < rng.uniform(0, _STRAY_SHARE)
    ranges[is_stray] *= rng.uniform(0.3, 1.3, is_stray.sum())
    points = rays[is_returned] * ranges[:, None] + (0, 0, sensor.height)

    boxes, names = plan.boxes()
    hits = np.bincount(owners[sources[(sources >= 0) & ~is_stray]], minlength=len(boxes))
    is_labelled = (names != "") & (hits >= LEAST_HITS)
    boxes = boxes[is_labelled]
    boxes[:, 6] = wrap_angle(boxes[:, 6])

    _bend_ground(points, boxes, rng)
    if rng.random() < _OFF_CENTRE_SHARE:
        shift = rng.normal(0, 8, 2)
        points[:, :2] += shift
        boxes[:, :2] += shift
    return TownScan(points.astype(np.float32), boxes.astype(np.float32), names[is_labelled])


def _add_carrier(plan: Plan, sensor: Sensor) -> None:
    """Keep the sensor's place free. Some sensors see the car that they are on, which no data set labels."""
    random = plan.random
    pose = Pose(0, 0, random.uniform(-math.pi, math.pi))
    carrier = vehicles.car(random)
    if 0.15 < sensor.height - carrier.size[2] < 0.8 and random.random() < 0.5:
        plan.place(Thing(carrier.size, carrier.parts), pose)
    else:
        plan.reserve(pose, 2.5, 2.5)


def _is_returned(ranges: Array, sources: Array, rng: Generator) -> Array:
    """Echoes fade with distance, and those of asphalt, which rays meet at a grazing angle, fade first."""
    ground_reach = rng.uniform(20, 100)
    lost_on_ground = (ranges / ground_reach) ** 4
    lost_elsewhere = (ranges / rng.uniform(65, 200)) ** 2
    lost = rng.uniform(0, 0.12) + np.where(sources == GROUND, lost_on_ground, lost_elsewhere)
    return (sources != NO_RETURN) & (rng.random(len(ranges)) > lost)


def _bend_ground(points: Array, boxes: Array, rng: Generator) -> None:
    """Lift all onto a slope with gentle hills, in place. That is far cheaper than casting rays at such a ground."""
    slope = rng.normal(0, rng.choice([0.008, 0.035], p=[0.7, 0.3]), 2)
    wavelengths = np.array([150, 60, 25, 8])
    directions = rng.uniform(0, 2 * math.pi, len(wavelengths))
    waves = 2 * math.pi / wavelengths * np.stack([np.cos(directions), np.sin(directions)])
    amplitudes = rng.normal(0, 1, len(wavelengths)) * wavelengths * rng.uniform(0, 0.003)
    phases = rng.uniform(0, 2 * math.pi, len(wavelengths))
    for positions in (points, boxes):
        xy = positions[:, :2]
        hills = np.sin((xy @ waves + phases).astype(np.float32)) - np.sin(phases)
        positions[:, 2] += xy @ slope + hills @ amplitudes
