"""Pedestrians, and riders of bicycles and motorcycles."""

import math
from random import Random

from pcdet.datasets.town.parts import Part, Surface, Thing, Vector, rod, wheel

_CHILD_SHARE = 0.06
_MOTORCYCLE_SHARE = 0.25  # of the two-wheelers


def pedestrian(random: Random) -> Thing:
    """Someone who stands or walks, perhaps with a coat or a bag."""
    height = random.gauss(1.72, 0.09)
    if random.random() < _CHILD_SHARE:
        height = random.uniform(1.1, 1.5)
    girth = random.uniform(0.85, 1.3) * height / 1.72
    stride = random.choice([0.05, 0.25, 0.25]) * height * random.uniform(-1, 1)  # of the left foot, ahead of the hip
    cloth = _cloth(random)

    hip = (0.0, 0.0, 0.52 * height)
    neck = (random.uniform(-0.02, 0.1), 0.0, 0.83 * height)
    parts = _upper_body(random, hip, neck, girth, cloth)
    for side in (-1, 1):
        y = side * 0.1 * girth
        knee = (0.55 * side * stride + 0.04, y, 0.28 * height)
        parts.append(rod((0, y, hip[2]), knee, 0.17 * girth, cloth))
        parts.append(rod(knee, (side * stride, y, 0.06), 0.12 * girth, cloth))
        hand = (random.uniform(-0.05, 0.15) - 0.6 * side * stride, side * 0.27 * girth, 0.48 * height)
        parts.append(rod((neck[0], side * 0.2 * girth, neck[2] - 0.07), hand, 0.1 * girth, cloth))
    if random.random() < 0.2:  # a coat or a skirt
        parts.append(Part((0, 0, 0.43 * height), (0.36 * girth, 0.46 * girth, 0.3 * height), cloth, 0.16))
    if random.random() < 0.2:
        parts.append(Part((0, random.choice([-0.3, 0.3]), 0.36 * height), (0.35, 0.15, 0.35), cloth, 0.05, 0.05))
    length = max(0.62 * girth, 2 * abs(stride) + 0.3)
    return Thing((length, 0.66 * girth, height + 0.03), parts, "pedestrian")


def cyclist(random: Random) -> Thing:
    """A bicycle or a motorcycle with its rider."""
    vehicle = two_wheeler(random)
    length, _, bar_height = vehicle.size
    girth = random.uniform(0.85, 1.25)
    cloth = _cloth(random)
    lean = random.uniform(0.1, 0.75)  # radians
    hip = (-0.13 * length, 0.0, bar_height - random.uniform(0, 0.15))
    neck = (hip[0] + 0.56 * math.sin(lean), 0.0, hip[2] + 0.56 * math.cos(lean))

    parts = [*vehicle.parts, *_upper_body(random, hip, neck, girth, cloth)]
    crank = random.uniform(0, 2 * math.pi)
    for side in (-1, 1):
        foot = (side * 0.17 * math.cos(crank) - 0.05, side * 0.16, 0.33 + side * 0.17 * math.sin(crank))
        knee = (hip[0] + 0.2 + 0.45 * foot[2], side * 0.17, foot[2] + 0.42)
        parts.append(rod((hip[0], side * 0.1, hip[2]), knee, 0.16 * girth, cloth))
        parts.append(rod(knee, foot, 0.11 * girth, cloth))
        parts.append(rod((neck[0], side * 0.2, neck[2] - 0.07), (0.22 * length, side * 0.27, bar_height), 0.09, cloth))
    return Thing((length, 0.58 * girth + 0.08, neck[2] + 0.3), parts, "cyclist")


def two_wheeler(random: Random) -> Thing:
    """A bicycle or a motorcycle with nobody on it, which is background."""
    length = random.uniform(1.6, 1.9)
    height = random.uniform(0.95, 1.12)
    metal = Surface(absorbed=random.uniform(0, 0.5))
    is_motorcycle = random.random() < _MOTORCYCLE_SHARE
    if is_motorcycle:
        length += 0.25
        parts = [Part((0, 0, 0.58), (0.7 * length, random.uniform(0.35, 0.6), 0.55), metal, 0.17, 0.17)]
        parts += [wheel(end * (length / 2 - 0.3), 0, 0.6, 0.14, metal) for end in (-1, 1)]
    else:
        spokes = Surface(transparent=random.uniform(0.5, 0.85))
        parts = [wheel(end * (length / 2 - 0.34), 0, 0.68, 0.05, spokes) for end in (-1, 1)]
        parts.append(rod((-0.05, 0, 0.3), (0.22 * length, 0, 0.8), 0.06, metal))
        parts.append(rod((-0.05, 0, 0.3), (-0.14 * length, 0, height - 0.1), 0.06, metal))
        parts.append(rod((-0.4 * length, 0, 0.72), (0.22 * length, 0, 0.8), 0.06, metal))
    parts.append(rod((length / 2 - 0.34, 0, 0.34), (0.22 * length, 0, height), 0.07, metal))
    parts.append(rod((0.22 * length, -0.28, height), (0.22 * length, 0.28, height), 0.05, metal))
    return Thing((length, 0.6, height), parts)


def _upper_body(random: Random, hip: Vector, neck: Vector, girth: float, cloth: Surface) -> list[Part]:
    """The trunk and the head, and perhaps a rucksack."""
    lean = math.atan2(neck[0] - hip[0], neck[2] - hip[2])
    middle = ((hip[0] + neck[0]) / 2, 0.0, (hip[2] + neck[2]) / 2)
    trunk_size = (0.25 * girth, 0.39 * girth, math.dist(hip, neck) + 0.1)
    parts = [
        Part(middle, trunk_size, cloth, 0.11, 0.09, angles=(0, lean, 0)),
        Part((neck[0] + 0.03, 0, neck[2] + 0.16), (0.21, 0.17, 0.26), _cloth(random), 0.085, 0.085),
    ]
    if random.random() < 0.25:
        parts.append(Part((middle[0] - 0.2, 0, middle[2] + 0.05), (0.2, 0.32, 0.42), cloth, 0.08, 0.08))
    return parts


def _cloth(random: Random) -> Surface:
    return Surface(absorbed=0.5 * random.random() ** 3, depth=0.01)
