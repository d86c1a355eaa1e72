"""Follows a sensor's rays to the first part that stops them.

A part is tried only against the rays in its span of azimuths. A ray that enters its bounding box then steps forward by
its distance from the surface until it arrives (sphere tracing; Hart, 1996).
"""

import math

import numpy as np
from numpy.random import Generator

from pcdet.datasets.town.sensors import Sensor
from pcdet.jit import kernel
from pcdet.structures.geometry import Array

GROUND = -1  # in place of a part's row
NO_RETURN = -2

_ARRIVED = 0.004  # metres from a surface
_MOST_STEPS = 24

Vector = tuple[float, float, float]
Shape = tuple[float, ...]  # half of the size along x, y and z; the radii; the sides' slopes; their cosines


def cast(sensor: Sensor, parts: Array, reach: float, rng: Generator) -> tuple[Array, Array, Array]:
    """Cast all rays into a scene that stands on the plane z = 0.

    Args:
        sensor: It is above the origin.
        parts: `[P, 18]`, each as `Part.row` gives it.
        reach: The longest range, in metres.
        rng: Decides which rays pass or are lost.

    Returns:
        Each ray's unit direction `[R, 3]`, its range `[R]`, and what returned it `[R]`: the row of a part, `GROUND` or
        `NO_RETURN`.
    """
    level = np.cos(sensor.elevations)
    rays = np.column_stack(
        [level * np.cos(sensor.azimuths), level * np.sin(sensor.azimuths), np.sin(sensor.elevations)]
    )
    ranges = np.minimum(sensor.height / np.maximum(-rays[:, 2], 1e-9), reach)
    sources = np.where(ranges < reach, GROUND, NO_RETURN)

    around_sensor = parts.copy()
    around_sensor[:, 2] -= sensor.height
    near_first = np.argsort(np.hypot(parts[:, 0], parts[:, 1]))  # so that most hidden parts cost no tracing
    _cast(around_sensor, near_first, rays, sensor.azimuths, ranges, sources, rng)
    return rays, ranges, sources


@kernel
def _cast(
    parts: Array, order: Array, rays: Array, azimuths: Array, ranges: Array, sources: Array, rng: Generator
) -> None:
    """Shorten `ranges` and change `sources` wherever a part is nearer. The sensor is at the origin."""
    for row in order:
        part = parts[row]
        transparent, absorbed, gloss, depth = part[14:18]
        axes = _axes(part[6], part[7], part[8])
        origin = _turned(axes, -part[0], -part[1], -part[2])
        shape = _shape(part)
        radius = math.sqrt(shape[0] ** 2 + shape[1] ** 2 + shape[2] ** 2)
        distance = math.sqrt(part[0] ** 2 + part[1] ** 2 + part[2] ** 2)
        least_along = math.sqrt(max(distance**2 - radius**2, 0.0)) if distance > radius else -np.inf

        first, count = _span_of_rays(part, axes, azimuths)
        for number in range(first, first + count):
            ray = number - len(rays) if number >= len(rays) else number
            x, y, z = rays[ray, 0], rays[ray, 1], rays[ray, 2]
            misses_its_sphere = x * part[0] + y * part[1] + z * part[2] < least_along
            if misses_its_sphere or ranges[ray] < distance - radius:
                continue
            direction = _turned(axes, x, y, z)
            way = _way_to_surface(shape, origin, direction, ranges[ray])
            if way >= ranges[ray] or (transparent > 0 and rng.random() < transparent):
                continue
            if depth > 0:
                way -= depth * math.log(1 - rng.random())
                if way >= ranges[ray] or _distance_at(shape, origin, direction, way) > _ARRIVED:
                    continue

            returned = 1 - absorbed
            if gloss > 0:
                closing = _distance_at(shape, origin, direction, way - 0.02) - _distance_at(
                    shape, origin, direction, way
                )
                returned *= 1 - gloss * (1 - min(max(closing / 0.02, 0.0), 1.0)) ** 2
            ranges[ray] = way
            sources[ray] = row if returned == 1 or rng.random() < returned else NO_RETURN


@kernel
def _axes(roll: float, pitch: float, yaw: float) -> tuple[Vector, Vector, Vector]:
    """A part's own x, y and z axes in the scene."""
    cr, cp, cy = math.cos(roll), math.cos(pitch), math.cos(yaw)
    sr, sp, sy = math.sin(roll), math.sin(pitch), math.sin(yaw)
    return (
        (cy * cp, sy * cp, -sp),
        (cy * sp * sr - sy * cr, sy * sp * sr + cy * cr, cp * sr),
        (cy * sp * cr + sy * sr, sy * sp * cr - cy * sr, cp * cr),
    )


@kernel
def _turned(axes: tuple[Vector, Vector, Vector], x: float, y: float, z: float) -> Vector:
    """A vector of the scene, along a part's axes."""
    return (
        axes[0][0] * x + axes[0][1] * y + axes[0][2] * z,
        axes[1][0] * x + axes[1][1] * y + axes[1][2] * z,
        axes[2][0] * x + axes[2][1] * y + axes[2][2] * z,
    )


@kernel
def _span_of_rays(part: Array, axes: tuple[Vector, Vector, Vector], azimuths: Array) -> tuple[int, int]:
    """The first ray that may hit a part's bounding box, and their number. They may wrap around to ray 0."""
    bearing = math.atan2(part[1], part[0])
    least = 0.0
    most = 0.0
    for corner in range(8):
        x = part[0]
        y = part[1]
        for axis in range(3):
            half = part[3 + axis] * ((corner >> axis & 1) - 0.5)
            x += half * axes[axis][0]
            y += half * axes[axis][1]
        angle = math.atan2(part[0] * y - part[1] * x, part[0] * x + part[1] * y)
        least = min(least, angle)
        most = max(most, angle)
    if most - least >= math.pi or (part[0] == 0 and part[1] == 0):  # it is above or below the sensor
        return 0, len(azimuths)

    start = (bearing + least + math.pi) % (2 * math.pi) - math.pi
    end = start + most - least
    first = np.searchsorted(azimuths, start)
    wrapped = np.searchsorted(azimuths, end - 2 * math.pi)
    return int(first), int(np.searchsorted(azimuths, end) - first + wrapped)


@kernel
def _shape(part: Array) -> Shape:
    length, width, height = part[3:6]
    corner = min(part[9], length / 2, width / 2)
    edge = min(part[10], length / 2, width / 2, height / 2)
    front, back, side = part[11] / height, part[12] / height, part[13] / height
    cosines = (1 / math.hypot(1, front), 1 / math.hypot(1, back), 1 / math.hypot(1, side))
    return (length / 2, width / 2, height / 2, corner, edge, front, back, side, cosines[0], cosines[1], cosines[2])


@kernel
def _way_to_surface(shape: Shape, origin: Vector, direction: Vector, limit: float) -> float:
    """How far a ray goes until it meets a part from outside, or infinity if it does not before `limit`."""
    enters = -np.inf
    leaves = limit
    for axis in range(3):
        inverse = 1 / direction[axis]
        to_low_face = (-shape[axis] - origin[axis]) * inverse
        to_high_face = (shape[axis] - origin[axis]) * inverse
        enters = max(enters, min(to_low_face, to_high_face))
        leaves = min(leaves, max(to_low_face, to_high_face))
    way = enters
    for _ in range(_MOST_STEPS):
        if not 0 < way <= leaves:
            break
        distance = _distance_at(shape, origin, direction, way)
        if distance < _ARRIVED:
            return way
        way += distance
    return np.inf


@kernel
def _distance_at(shape: Shape, origin: Vector, direction: Vector, way: float) -> float:
    """From a point on a ray to a part's surface. It is negative inside, and only close to the truth near a taper."""
    half_length, half_width, half_height, corner, edge, front, back, side, front_cos, back_cos, side_cos = shape
    x = origin[0] + way * direction[0]
    y = origin[1] + way * direction[1]
    z = origin[2] + way * direction[2]
    rise = z + half_height
    past_an_end = max((x - half_length + front * rise) * front_cos, (-x - half_length + back * rise) * back_cos)
    past_a_side = (abs(y) - half_width + side * rise) * side_cos
    return _rounded(_rounded(past_an_end, past_a_side, corner), abs(z) - half_height, edge)


@kernel
def _rounded(first: float, second: float, radius: float) -> float:
    """The distance from two faces that meet at a rounded right angle, given that from each."""
    first += radius
    second += radius
    if first > 0 and second > 0:
        return math.sqrt(first * first + second * second) - radius
    return max(first, second) - radius
