"""The one solid that everything in the town is built from, and the surfaces that it can have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pcdet.structures.geometry import Array

Vector = tuple[float, float, float]


class Surface(NamedTuple):
    """What happens to a ray that reaches a part.

    Attributes:
        transparent: The share of rays that go on, as through glass or a fence.
        absorbed: The share of the others that give no return, as from black paint.
        gloss: The further share that is mirrored away at a grazing angle.
        depth: The mean way, in metres, that a ray goes into the part before it returns, as in foliage.
    """

    transparent: float = 0.0
    absorbed: float = 0.0
    gloss: float = 0.0
    depth: float = 0.0


MATT = Surface()


class Part(NamedTuple):
    """A box that can be rounded and tapered: a car's body, a wheel, a limb, a bush or a wall.

    Attributes:
        centre: In the frame of the thing that it is part of.
        size: Its length, width and height.
        surface: How it returns rays.
        corner: The radius of its corners, seen from above. Half of the width makes a cylinder.
        edge: The radius of its top and bottom edges.
        taper: How far its top is set in at the front, at the back, and at each side.
        angles: Its roll, pitch and yaw in radians, about the fixed x, then y, then z axis.
    """

    centre: Vector
    size: Vector
    surface: Surface = MATT
    corner: float = 0.0
    edge: float = 0.0
    taper: Vector = (0.0, 0.0, 0.0)
    angles: Vector = (0.0, 0.0, 0.0)

    def row(self) -> tuple[float, ...]:
        """Its 18 numbers, in the order in which `ray_casting` reads them."""
        return *self.centre, *self.size, *self.angles, self.corner, self.edge, *self.taper, *self.surface


@dataclass(frozen=True)
class Thing:
    """An object in its own frame: it faces +x, and stands on z = 0 with its middle at the origin.

    Attributes:
        size: The length, width and height of its box.
        parts: What rays can hit.
        name: Its class, or empty for background.
    """

    size: Vector
    parts: Sequence[Part]
    name: str = ""

    @cached_property
    def rows(self) -> Array:
        """`[parts, 18]`, as `Part.row` gives them."""
        return np.array([part.row() for part in self.parts])


def upright(size: Vector, surface: Surface = MATT, corner: float = 0.0, edge: float = 0.0, bottom: float = 0.0) -> Part:
    """A part above the origin, from the height `bottom` upwards."""
    return Part((0.0, 0.0, bottom + size[2] / 2), size, surface, corner, edge)


def rod(start: Vector, end: Vector, thickness: float, surface: Surface = MATT) -> Part:
    """A round bar between two points, such as a limb or a tube."""
    dx = end[0] - start[0]
    dy = end[1] - start[1]
    dz = end[2] - start[2]
    centre = (start[0] + dx / 2, start[1] + dy / 2, start[2] + dz / 2)
    size = (math.hypot(dx, dy, dz) + thickness, thickness, thickness)
    angles = (0.0, -math.atan2(dz, math.hypot(dx, dy)), math.atan2(dy, dx))
    return Part(centre, size, surface, corner=thickness / 2, edge=thickness / 2, angles=angles)


def wheel(x: float, y: float, diameter: float, width: float, surface: Surface) -> Part:
    """A disc that stands on the ground, and rolls along x."""
    size = (diameter, diameter, width)
    return Part((x, y, diameter / 2), size, surface, corner=diameter / 2, angles=(math.pi / 2, 0.0, 0.0))
