"""Casts the rays of a spinning sensor into a street."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pcdet.datasets.simulated.street import CLUTTER, Street
from pcdet.structures.geometry import Array, rotate_xy

# Elevations and azimuths.
AHEAD = np.radians(np.linspace(-24.0, 2.0, 64)), np.radians(np.arange(-45.0, 45.0, 0.35))
ALL_AROUND = np.radians(np.linspace(-22.0, 2.0, 32)), np.radians(np.arange(-180.0, 180.0, 1.0))
LEAST_HITS = 5  # a car with fewer gets no label
_REACH = 60.0  # metres
_RANGE_NOISE, _REFLECTANCE_NOISE, _LOST_SHARE = 0.02, 0.05, 0.05
_ROAD_REFLECTANCE = 0.25


class Scan(NamedTuple):
    points: Array  # [N, 4] float32: x, y, z, reflectance
    hits: Array  # [cars]: the rays that end on each
    visible: Array  # [cars]: their share of the rays that would, were nothing in the way


def scan(street: Street, rng: Generator, beams: tuple[Array, Array] = AHEAD) -> Scan:
    elevation, azimuth = (angles.ravel() for angles in np.meshgrid(*beams, indexing="ij"))
    rays = np.column_stack(
        [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)]
    )
    descent = -(rays * street.ground[:3]).sum(1)
    to_ground = np.where(descent > 0, street.ground[3] / descent.clip(min=1e-9), np.inf)
    distances = np.stack([*(_distances(rays, solid) for solid in street.solids), to_ground])
    surface, distance = distances.argmin(0), distances.min(0)

    owners, cars = np.append(street.owners, CLUTTER), range(len(street.cars))
    hits = np.array([np.sum((owners[surface] == car) & np.isfinite(distance)) for car in cars])
    possible = np.array([np.isfinite(distances[owners == car]).any(0).sum() for car in cars])

    returned = (distance < _REACH) & (rng.random(len(rays)) > _LOST_SHARE)
    count = returned.sum()
    xyz = rays[returned] * (distance[returned] + rng.normal(0, _RANGE_NOISE, count))[:, None]
    reflectance = np.append(street.reflectances, _ROAD_REFLECTANCE)[surface[returned]] + rng.normal(
        0, _REFLECTANCE_NOISE, count
    )
    return Scan(np.column_stack([xyz, reflectance.clip(0, 1)]).astype(np.float32), hits, hits / possible.clip(min=1))


def _distances(rays: Array, box: Array) -> Array:
    """Along each unit ray from the origin to the box, or infinity: the ray must be between all three pairs of faces."""
    origin = np.append(rotate_xy(-box[:2], -box[6]), -box[2])
    directions = np.vstack([rotate_xy(rays[:, :2], -box[6]).T, rays[:, 2]])
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = (((side * box[3:6] - origin)[:, None] / directions) for side in (-0.5, 0.5))
    enters, leaves = np.minimum(low, high).max(0), np.maximum(low, high).min(0)
    return np.where((enters <= leaves) & (enters > 0), enters, np.inf)
