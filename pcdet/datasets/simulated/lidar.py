"""Casts the rays of a spinning sensor, which is at the origin, into a street."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pcdet.datasets.simulated.street import CLUTTER, Street
from pcdet.structures.geometry import Array, rotate_xy


class Beams(NamedTuple):
    """A sensor has one ray for each pair of these angles, in radians."""

    elevations: Array
    azimuths: Array


AHEAD = Beams(np.radians(np.linspace(-24.0, 2.0, 64)), np.radians(np.arange(-45.0, 45.0, 0.35)))
ALL_AROUND = Beams(np.radians(np.linspace(-22.0, 2.0, 32)), np.radians(np.arange(-180.0, 180.0, 1.0)))
LEAST_HITS = 5  # a car with fewer gets no label

_REACH = 60.0  # metres
_RANGE_NOISE = 0.02  # a standard deviation, in metres
_REFLECTANCE_NOISE = 0.05  # a standard deviation
_LOST_SHARE = 0.05  # of the rays, which give no return
_ROAD_REFLECTANCE = 0.25


class Scan(NamedTuple):
    """What the sensor measured, and how well it saw each car."""

    points: Array  # [N, 4] float32: x, y, z, reflectance
    hits: Array  # [cars]: the rays that end on each
    visible: Array  # [cars]: their share of the rays that would, were nothing in the way


def scan(street: Street, rng: Generator, beams: tuple[Array, Array] = AHEAD) -> Scan:
    """Follow each ray to the first surface, and add the sensor's noise. `beams` are the elevations and azimuths."""
    rays = _directions(*beams)
    distances = distances_to_surfaces(street, rays)
    first_surface = distances.argmin(axis=0)
    distance = distances.min(axis=0)

    has_returned = (distance < _REACH) & (rng.random(len(rays)) > _LOST_SHARE)
    count = has_returned.sum()
    ranges = distance[has_returned] + rng.normal(0, _RANGE_NOISE, count)
    xyz = rays[has_returned] * ranges[:, None]
    surface_reflectances = np.append(street.reflectances, _ROAD_REFLECTANCE)
    reflectances = surface_reflectances[first_surface[has_returned]] + rng.normal(0, _REFLECTANCE_NOISE, count)
    points = np.column_stack([xyz, reflectances.clip(0, 1)]).astype(np.float32)

    car_of_surface = np.append(street.car_indices, CLUTTER)
    car_of_ray = np.where(np.isfinite(distance), car_of_surface[first_surface], CLUTTER)
    cars = range(len(street.cars))
    hits = np.array([np.sum(car_of_ray == car) for car in cars])
    unobstructed_hits = np.array([np.isfinite(distances[car_of_surface == car]).any(axis=0).sum() for car in cars])
    return Scan(points, hits, visible=hits / unobstructed_hits.clip(min=1))


def distances_to_surfaces(street: Street, rays: Array) -> Array:
    """`[surfaces, rays]`, in lengths of each of `rays: [R, 3]`: to the solids, and then to the road."""
    to_solids = [_distances_to_box(rays, solid) for solid in street.solids]
    return np.stack([*to_solids, _distances_to_road(rays, street.ground)])


def _directions(elevations: Array, azimuths: Array) -> Array:
    """Unit vectors `[rays, 3]`, ring by ring."""
    elevation_grid, azimuth_grid = np.meshgrid(elevations, azimuths, indexing="ij")
    elevation = elevation_grid.ravel()
    azimuth = azimuth_grid.ravel()
    horizontal = np.cos(elevation)
    return np.column_stack([horizontal * np.cos(azimuth), horizontal * np.sin(azimuth), np.sin(elevation)])


def _distances_to_road(rays: Array, ground: Array) -> Array:
    """Along each ray to the plane `ground: [4]`, or infinity for a ray that does not descend to it."""
    descent = -(rays * ground[:3]).sum(axis=1)
    return np.where(descent > 0, ground[3] / descent.clip(min=1e-9), np.inf)


def _distances_to_box(rays: Array, box: Array) -> Array:
    """Along each ray to the box, or infinity. A ray is in the box where it is between all three pairs of faces."""
    # In the box's own frame.
    origin = np.append(rotate_xy(-box[:2], -box[6]), -box[2])
    directions = np.vstack([rotate_xy(rays[:, :2], -box[6]).T, rays[:, 2]])
    half_size = 0.5 * box[3:6]
    with np.errstate(divide="ignore", invalid="ignore"):  # a ray may be parallel to a face
        to_low_faces = (-half_size - origin)[:, None] / directions
        to_high_faces = (half_size - origin)[:, None] / directions
    enters = np.minimum(to_low_faces, to_high_faces).max(axis=0)
    leaves = np.maximum(to_low_faces, to_high_faces).min(axis=0)
    return np.where((enters <= leaves) & (enters > 0), enters, np.inf)
