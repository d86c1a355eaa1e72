"""The background. Much of it is as large as a car or a person, so that a model has to learn their shapes."""

import math
from random import Random

from pcdet.datasets.town.parts import MATT, Part, Surface, Thing, rod, upright


def foliage(random: Random) -> Surface:
    """From a clipped hedge's to a bare shrub's."""
    return Surface(absorbed=random.uniform(0, 0.2), depth=0.03 * 20 ** random.random())


def bush(random: Random) -> Thing:
    """A few overlapping clumps of leaves."""
    length = 0.5 * 10 ** random.random()
    width = min(length, random.uniform(0.5, 2.6))
    height = random.uniform(0.4, 2.3)
    leaves = foliage(random)
    parts = []
    for _ in range(random.randint(1, 3 + int(length))):
        size = (length * random.uniform(0.35, 1), width * random.uniform(0.5, 1), height * random.uniform(0.5, 1.2))
        x = random.uniform(-0.5, 0.5) * (length - size[0])
        y = random.uniform(-0.5, 0.5) * (width - size[1])
        radius = min(size) * random.uniform(0.2, 0.5)
        parts.append(Part((x, y, 0.42 * size[2]), size, leaves, 2 * radius, radius))
    return Thing((length, width, height), parts)


def tree(random: Random) -> Thing:
    """Its box is that of the trunk, so that cars can stand under the crown."""
    girth = random.uniform(0.12, 0.7)
    fork = random.uniform(1.2, 4)
    top = (random.gauss(0, 0.15), random.gauss(0, 0.15), fork)
    parts = [rod((0, 0, 0), top, girth)]
    leaves = Surface(depth=random.uniform(0.2, 2))
    for _ in range(random.randint(1, 4)):
        width = random.uniform(1, 2.5 + 4 * girth)
        height = width * random.uniform(0.5, 1.2)
        centre = (random.gauss(0, width / 3), random.gauss(0, width / 3), fork + height / 2 + random.uniform(0, 1.5))
        parts.append(rod(top, centre, girth / 2))
        parts.append(Part(centre, (width, width, height), leaves, width / 2, height / 2))
    return Thing((girth, girth, fork), parts)


def pole(random: Random) -> Thing:
    """A bollard, a parking meter, a sign, a traffic light or a lamp post."""
    girth = random.uniform(0.05, 0.3)
    height = 0.6 * 12 ** random.random()
    parts = [upright((girth, girth, height), corner=girth / 2)]
    if random.random() < 0.6:
        size = (random.uniform(0.03, 0.35), random.uniform(0.2, 0.9), min(height / 2, random.uniform(0.25, 1.1)))
        parts.append(upright(size, corner=random.uniform(0, 0.1), bottom=height - size[2]))
    if height > 4:
        parts.append(rod((0, 0, height), (0, random.uniform(-3, 3), height + 0.3), 0.12))
    return Thing((0.3, 0.3, height), parts)


def street_furniture(random: Random) -> Thing:
    """A bin, a cabinet, a planter, a cone or a hydrant."""
    length = random.uniform(0.25, 1.3)
    width = random.uniform(0.25, min(length, 0.9))
    height = random.uniform(0.4, 1.9)
    inset = random.choice([0, 0, random.uniform(0, 0.4 * width)])
    part = upright((length, width, height), _weathered(random), random.uniform(0, width / 2), random.uniform(0, 0.1))
    parts = [part._replace(taper=(inset, inset, inset))]
    if random.random() < 0.15:
        parts.append(upright((length + 0.2, width + 0.2, 0.7), foliage(random), 0.4, 0.3, bottom=height))
    return Thing((length, width, height), parts)


def bulky_thing(random: Random) -> Thing:
    """A skip, a container, a kiosk, a stack or a heap: one to four blocks, often of a vehicle's size."""
    length = random.uniform(1.3, 7)
    width = random.uniform(0.8, 2.8)
    height = random.uniform(0.5, 3)
    surface = _weathered(random)
    if random.random() < 0.15:
        heap = upright((length, width, min(height, width / 2)), Surface(depth=0.05), width / 2)
        return Thing(heap.size, [heap._replace(taper=(0.4 * width, 0.4 * width, 0.4 * width))])
    count = random.choice([1, 1, 2, 3, 4])
    parts = []
    for number in range(count):
        size = (
            length / count * random.uniform(0.7, 1),
            width * random.uniform(0.6, 1),
            height * random.uniform(0.6, 1),
        )
        x = ((number + 0.5) / count - 0.5) * length
        parts.append(Part((x, 0, size[2] / 2), size, surface, random.uniform(0, 0.08)))
    return Thing((length, width, height), parts)


def framework(random: Random) -> Thing:
    """A bench, a table, a rack, a hoarding or a shelter: a top on legs, perhaps with a back."""
    length = random.uniform(0.8, 4.5)
    width = random.uniform(0.3, 1.8)
    height = random.uniform(0.45, 2.6)
    parts = [upright((length, width, random.uniform(0.04, 0.2)), _weathered(random), bottom=height)]
    for x in (-length / 2, length / 2):
        for y in (-width / 2, width / 2):
            parts.append(Part((x, y, height / 2), (0.08, 0.08, height)))
    if random.random() < 0.6:
        back = Surface(transparent=random.uniform(0, 0.8))
        parts.append(Part((0, width / 2, 0.7 * height + 0.2), (length, 0.05, 0.8 * height), back))
    return Thing((length, width, height), parts)


def barrier(random: Random, length: float) -> Thing:
    """A stretch of wall, hedge, fence or guard rail."""
    kind = random.choice(["wall", "hedge", "hedge", "fence", "rail"])
    height = random.uniform(0.4, 2.2)
    if kind == "wall":
        size = (length, random.uniform(0.15, 0.6), height)
        return Thing(size, [upright(size, _weathered(random))])
    if kind == "hedge":
        size = (length, random.uniform(0.5, 1.8), height + 0.2)
        return Thing(size, [upright(size, foliage(random), random.uniform(0, 0.6), random.uniform(0, 0.5), -0.1)])

    if kind == "fence":
        parts = [upright((length, 0.04, height), Surface(transparent=random.uniform(0.1, 0.9)))]
        parts.append(upright((length, 0.2, random.uniform(0.05, 0.6))))
    else:
        height = random.uniform(0.6, 1.2)
        parts = [upright((length, 0.1, random.uniform(0.05, 0.35)), bottom=height - 0.2)]
    posts = math.ceil(length / random.uniform(1.5, 4))
    girth = random.uniform(0.06, 0.35)
    for number in range(posts + 1):
        parts.append(Part(((number / posts - 0.5) * length, 0, height / 2), (girth, girth, height + 0.1)))
    return Thing((length, 0.3, height), parts)


def building(random: Random, length: float) -> Thing:
    """A block whose long sides have windows, piers, steps and porches."""
    depth = random.uniform(5, 12)
    height = random.uniform(2.5, 12)
    parts = [upright((length - 0.5, depth - 0.5, height), Surface(absorbed=random.choice([0, 0, 0.5, 0.9])))]
    sill = random.uniform(0.2, 1.3)
    parts.append(upright((length, depth, sill)))
    for storey in range(int(height / 3) + 1):
        parts.append(upright((length, depth, random.uniform(1, 1.7)), bottom=2.2 + 3 * storey))
    bays = math.ceil(length / random.uniform(2, 5))
    pier = random.uniform(0.3, length / bays)
    for number in range(bays + 1):
        x = (number / bays - 0.5) * (length - pier)
        parts.append(Part((x, 0, height / 2), (pier, depth + 0.02, height)))
    for _ in range(random.randint(0, 2)):
        size = (random.uniform(0.8, 4), depth + random.uniform(0.5, 3), random.uniform(0.3, 3))
        parts.append(Part((random.uniform(-0.4, 0.4) * length, 0, size[2] / 2), size))
    return Thing((length, depth + 1.5, height), parts)


def embankment(random: Random, length: float) -> Thing:
    """A grassy slope."""
    width = random.uniform(3, 12)
    height = width * random.uniform(0.08, 0.35)
    slope = upright((length, width, height), Surface(depth=random.uniform(0.02, 0.4)), corner=width / 3)
    inset = 0.4 * min(width, length)
    return Thing(slope.size, [slope._replace(taper=(inset, inset, inset))])


def _weathered(random: Random) -> Surface:
    if random.random() < 0.3:
        return Surface(absorbed=random.uniform(0, 0.7), gloss=random.random())
    return MATT
