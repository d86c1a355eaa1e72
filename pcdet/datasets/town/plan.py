"""The ground plan of a scene: what stands where, around a sensor at the origin."""

import math
from collections.abc import Callable
from functools import cache
from random import Random
from typing import NamedTuple

import numpy as np

from pcdet.datasets.town.parts import Part, Thing
from pcdet.jit import kernel
from pcdet.structures.geometry import Array, rotate_xy

Maker = Callable[[Random], Thing]

_VARIANTS = 2000  # of each kind of thing. Building one takes longer than scanning it, so they are kept
_MOST_THINGS = 2000
_LARGEST_RADIUS = 7.0  # of a thing that is made only if it is in view


class Pose(NamedTuple):
    """A place on the ground, and a heading in radians. `z` is the height of the pavement there."""

    x: float
    y: float
    heading: float = 0.0
    z: float = 0.0

    def moved(self, ahead: float, left: float, turn: float = 0.0) -> "Pose":
        """The pose at an offset that is given in this one's own frame."""
        cos = math.cos(self.heading)
        sin = math.sin(self.heading)
        return Pose(self.x + cos * ahead - sin * left, self.y + sin * ahead + cos * left, self.heading + turn, self.z)


class Plan:
    """Takes things one by one, and keeps those that are in view and touch no earlier one.

    Args:
        random: The source of all choices.
        reach: How far from the sensor things stand.
        field_of_view: The angle, in radians and centred on +x, in which they do.
    """

    def __init__(self, random: Random, reach: float, field_of_view: float) -> None:
        self.random = random
        self.reach = reach
        self.field_of_view = field_of_view
        self._things: list[Thing] = []
        self._poses: list[Pose] = []
        self._footprints = np.zeros((_MOST_THINGS, 5))  # x, y, half length, half width, heading
        self._taken = 0
        self._pavements: list[tuple[Pose, Part]] = []

    def is_in_view(self, pose: Pose, radius: float) -> bool:
        """Whether the sensor could see any of a circle."""
        distance = math.hypot(pose.x, pose.y)
        if distance <= radius:
            return True
        bearing = abs(math.atan2(pose.y, pose.x)) - math.asin(radius / distance)
        return distance - radius < self.reach and bearing < self.field_of_view / 2

    def add(self, make: Maker, pose: Pose) -> float:
        """Make a thing and stand it at `pose`, if there is room. Returns its length, or a car's if it is not seen."""
        if not self.is_in_view(pose, _LARGEST_RADIUS):
            return 4.5
        thing = _variant(make, self.random.randrange(_VARIANTS))
        self.place(thing, pose)
        return thing.size[0]

    def place(self, thing: Thing, pose: Pose) -> None:
        """Stand a thing at `pose`, on whatever pavement is there, if it is in view and there is room."""
        length, width, _ = thing.size
        if self.is_in_view(pose, math.hypot(length, width) / 2) and self.reserve(pose, length, width):
            self.lay(thing, pose._replace(z=self._height_at(pose)))

    def reserve(self, pose: Pose, length: float, width: float) -> bool:
        """Keep later things off a rectangle. Returns whether it was free."""
        if self._taken == _MOST_THINGS:
            return False
        self._footprints[self._taken] = (pose.x, pose.y, length / 2, width / 2, pose.heading)
        is_free = not _touches_an_earlier_one(self._footprints, self._taken)
        self._taken += is_free
        return is_free

    def lay(self, thing: Thing, pose: Pose) -> None:
        """Add a thing that takes up no room, such as grass."""
        self._things.append(thing)
        self._poses.append(pose)

    def pave(self, slab: Part, pose: Pose) -> None:
        """Add a raised surface, on which later things stand."""
        self.lay(Thing(slab.size, [slab]), pose)
        self._pavements.append((pose, slab))

    def _height_at(self, place: Pose) -> float:
        for pose, slab in self._pavements:
            offset = Pose(0, 0, -pose.heading).moved(place.x - pose.x, place.y - pose.y)
            if abs(offset.x) < slab.size[0] / 2 and abs(offset.y) < slab.size[1] / 2:
                return slab.size[2]
        return 0.0

    def boxes(self) -> tuple[Array, Array]:
        """The boxes `[M, 7]` of all things, and their names `[M]`, which are empty for the background."""
        x, y, heading, z = np.array(self._poses).reshape(-1, 4).T
        sizes = np.array([thing.size for thing in self._things]).reshape(-1, 3)
        names = np.array([thing.name for thing in self._things], str)
        return np.column_stack([x, y, z + sizes[:, 2] / 2, sizes, heading]), names

    def parts(self) -> tuple[Array, Array]:
        """The rows `[P, 18]` of all parts in the scene's frame, and the number `[P]` of each one's thing."""
        rows = np.concatenate([np.zeros((0, 18)), *(thing.rows for thing in self._things)])
        owners = np.repeat(np.arange(len(self._things)), [len(thing.parts) for thing in self._things])
        x, y, heading, z = np.array(self._poses).reshape(-1, 4)[owners].T
        rows[:, :2] = rotate_xy(rows[:, :2], heading)
        rows[:, :3] += np.column_stack([x, y, z])
        rows[:, 8] += heading
        return rows, owners


@cache
def _variant(make: Maker, number: int) -> Thing:
    return make(Random(number))


@kernel
def _touches_an_earlier_one(footprints: Array, row: int) -> bool:
    for earlier in range(row):
        if not (_is_beyond_a_side(footprints, row, earlier) or _is_beyond_a_side(footprints, earlier, row)):
            return True
    return False


@kernel
def _is_beyond_a_side(footprints: Array, row: int, other: int) -> bool:
    """Whether a side of one rectangle separates it from another. Two that are apart always have such a side."""
    x, y, half_length, half_width, heading = footprints[row]
    other_x, other_y, other_length, other_width, other_heading = footprints[other]
    dx = other_x - x
    dy = other_y - y
    if abs(dx) + abs(dy) > 2 * (half_length + half_width + other_length + other_width):
        return True
    cos = abs(math.cos(other_heading - heading))
    sin = abs(math.sin(other_heading - heading))
    ahead = abs(dx * math.cos(heading) + dy * math.sin(heading))
    aside = abs(dy * math.cos(heading) - dx * math.sin(heading))
    is_ahead = ahead > half_length + cos * other_length + sin * other_width
    return bool(is_ahead or aside > half_width + sin * other_length + cos * other_width)
