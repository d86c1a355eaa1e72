"""Random LiDARs: how high they are mounted, and where their rays point."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pcdet.structures.geometry import Array

# The share of the sensors, and the lowest and highest mounting in metres.
_MOUNTINGS = {"robot": (0.1, 0.3, 1.2), "car": (0.72, 1.5, 2.2), "truck": (0.08, 2.2, 3.3), "pole": (0.1, 3.3, 7.0)}
# By the number of beams: the share of the spinning sensors, and their narrowest and widest vertical view in degrees.
_SPINNING = {16: (0.12, 20, 32), 32: (0.25, 28, 45), 40: (0.13, 23, 40), 64: (0.4, 25, 45), 128: (0.1, 30, 60)}
_SOLID_STATE_SHARE = 0.12


class Sensor(NamedTuple):
    """A sensor above the origin. Angles are in radians.

    Attributes:
        height: Above the ground, in metres.
        azimuths: `[R]`, ascending, from -pi to pi.
        elevations: `[R]`.
        range_errors: `[R]`: the metres by which each ray measures too far, from noise and from poor calibration.
    """

    height: float
    azimuths: Array
    elevations: Array
    range_errors: Array


def random_sensor(rng: Generator, field_of_view: float) -> Sensor:
    """Draw a sensor whose rays are within `field_of_view` radians, centred on +x."""
    mountings = np.array(list(_MOUNTINGS.values()))
    _, lowest, highest = rng.choice(mountings, p=mountings[:, 0])
    height = rng.uniform(lowest, highest)
    half_view = np.degrees(field_of_view) / 2

    if rng.random() < _SOLID_STATE_SHARE:
        pattern = rng.choice([_rosette, _raster])  # type: ignore[arg-type]
        azimuths, elevations, lasers = pattern(rng, min(half_view, 60))
    else:
        azimuths, elevations, lasers = _rings(rng, half_view)
    elevations = elevations - 3 * max(0, height - 2.5)  # a high sensor looks down

    calibration = rng.normal(0, rng.uniform(0, 0.03), lasers.max() + 1)
    errors = calibration[lasers] + rng.normal(0, rng.uniform(0.005, 0.025), len(lasers))
    order = np.argsort(azimuths, kind="stable")
    return Sensor(height, np.radians(azimuths[order]), np.radians(elevations[order].clip(-85, 85)), errors[order])


def _rings(rng: Generator, half_view: float) -> tuple[Array, Array, Array]:
    """A spinning sensor's azimuths and elevations in degrees, and each ray's laser."""
    beams = int(rng.choice(list(_SPINNING), p=[share for share, _, _ in _SPINNING.values()]))
    _, narrowest, widest = _SPINNING[beams]
    view = rng.uniform(narrowest, widest)
    top = view * rng.uniform(0.07, 0.5)

    # Many sensors crowd their beams around the horizon, where far objects are.
    crowding = rng.choice([1, rng.uniform(1, 2.2)])
    even = np.linspace(-((view - top) ** (1 / crowding)), top ** (1 / crowding), beams)
    elevations = np.sign(even) * (0.25 * np.abs(even) / np.abs(even).max() * (view - top))
    elevations += 0.75 * np.sign(even) * np.abs(even) ** crowding
    elevations += rng.normal(0, 0.04, beams)

    step = rng.uniform(0.15, 0.4)
    columns = np.arange(-half_view, half_view - step, step)
    azimuths = columns[:, None] + rng.uniform(0, step, beams) * rng.integers(2)
    lasers = np.tile(np.arange(beams), len(columns))
    return azimuths.ravel(), elevations[lasers], lasers


def _rosette(rng: Generator, half_view: float) -> tuple[Array, Array, Array]:
    """Two turning prisms draw petals, which are densest in the middle."""
    time = np.linspace(0, 1, rng.integers(10_000, 30_000))
    petals = np.exp(2j * np.pi * rng.uniform(20, 70) * time) + np.exp(-2j * np.pi * rng.uniform(20, 70) * time)
    return half_view * petals.real / 2, rng.uniform(12, 30) * petals.imag / 2, np.zeros(len(time), int)


def _raster(rng: Generator, half_view: float) -> tuple[Array, Array, Array]:
    """A swinging mirror draws bowed lines."""
    lines = np.linspace(-1, 1, rng.integers(40, 110))
    across = np.linspace(-1, 1, round(2 * half_view / rng.uniform(0.2, 0.35)))
    elevations = rng.uniform(10, 16) * lines + rng.uniform(-2, 2) * across[:, None] ** 2
    return np.repeat(half_view * across, len(lines)), elevations.ravel(), np.zeros(elevations.size, int)
