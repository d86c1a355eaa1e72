"""Renders a street as a camera sees it, with the same rays and boxes as the LiDAR."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pcdet.datasets.simulated.lidar import distances_to_surfaces
from pcdet.datasets.simulated.street import CLUTTER, Street
from pcdet.structures import Camera
from pcdet.structures.geometry import Array

_ROAD_COLOUR = (95, 95, 100)
_SKY_COLOUR = (190, 200, 210)
_BRIGHTNESS = (0.7, 1.15)  # of a whole image
_PIXEL_NOISE = 4  # a standard deviation


class Rendering(NamedTuple):
    """An image, and what each of its pixels shows."""

    image: Array  # [H, W, 3] uint8
    cars: Array  # [H, W]: the car's index, or CLUTTER


def render(street: Street, colours: Array, camera: Camera, size: tuple[int, int], rng: Generator) -> Rendering:
    """Cast a ray through the centre of each pixel. `colours: [solids, 3]` are RGB, and `size` is height and width."""
    rows, columns = np.indices(size).reshape(2, -1) + 0.5
    [position] = camera.unproject(np.zeros((1, 3)))
    rays = camera.unproject(np.column_stack([columns, rows, np.ones(len(rows))])) - position
    distances = distances_to_surfaces(street.shifted(-position), rays)
    sky = len(distances)
    surfaces = np.where(np.isfinite(distances.min(0)), distances.argmin(0), sky).reshape(size)

    image = np.vstack([colours, _ROAD_COLOUR, _SKY_COLOUR])[surfaces] * rng.uniform(*_BRIGHTNESS)
    image += rng.normal(0, _PIXEL_NOISE, image.shape)
    car_of_surface = np.append(street.car_indices, [CLUTTER, CLUTTER])
    return Rendering(image.clip(0, 255).astype(np.uint8), car_of_surface[surfaces])
