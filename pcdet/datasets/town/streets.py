"""Fills a plan: streets with their traffic and parked cars, car parks, and whatever stands between them.

Every density is drawn anew for each scene, so that there are bare country roads as well as crowded squares.
"""

import math
from collections.abc import Callable
from random import Random

from pcdet.datasets.town import people, scenery, vehicles
from pcdet.datasets.town.parts import Surface, Thing, upright
from pcdet.datasets.town.plan import Maker, Plan, Pose

_LANE = 3.3  # metres
_TRAFFIC: dict[Maker, int] = {vehicles.car: 76, vehicles.truck: 9, vehicles.bus: 6, people.cyclist: 9}
_PARKED: dict[Maker, int] = {vehicles.car: 93, vehicles.truck: 2, scenery.bulky_thing: 3, people.two_wheeler: 2}
_ON_PAVEMENTS: dict[Maker, int] = {
    scenery.pole: 28,
    scenery.tree: 18,
    scenery.street_furniture: 14,
    scenery.bush: 10,
    scenery.framework: 4,
    people.two_wheeler: 5,
    people.pedestrian: 18,
    people.cyclist: 8,
}
_ANYWHERE: dict[Maker, int] = {
    scenery.bush: 26,
    scenery.tree: 12,
    scenery.pole: 8,
    scenery.street_furniture: 8,
    scenery.bulky_thing: 9,
    scenery.framework: 5,
    people.two_wheeler: 2,
    people.pedestrian: 10,
    people.cyclist: 7,
    vehicles.car: 12,
    vehicles.truck: 1,
}


def fill(plan: Plan) -> None:
    """Build a scene around a sensor that is on a street or beside one."""
    random = plan.random
    heading = random.choice([random.gauss(0, 0.3), random.uniform(-math.pi, math.pi)])
    streets = [(Pose(0, 0, heading).moved(0, random.gauss(0, 2)), _LANE * random.choice([1.3, 2, 2, 2, 3, 4, 6]))]
    if random.random() < 0.5:
        crossing = streets[0][0].moved(random.uniform(-20, 40), 0, random.gauss(math.pi / 2, 0.25))
        streets.append((crossing, _LANE * random.choice([2, 2, 4])))

    for middle, width in streets:
        _traffic(plan, middle, width)
    for middle, width in streets:
        for side in (middle, middle.moved(0, 0, math.pi)):
            _roadside(plan, side.moved(0, width / 2))
    for _ in range(random.choice([0, 0, 1, 2])):
        _car_park(plan, _somewhere(plan)._replace(heading=heading))
    _scatter(plan)


def _traffic(plan: Plan, middle: Pose, width: float) -> None:
    """Each lane has its own density, down to a queue."""
    random = plan.random
    lanes = round(width / _LANE)
    for lane in range(lanes):
        left = (lane - (lanes - 1) / 2) * _LANE
        mean_gap = 3 * 30 ** random.random()
        start = middle.moved(0, left, math.pi * (left > 0))
        along = random.uniform(0, mean_gap) - plan.reach
        while along < plan.reach:
            pose = start.moved(along, random.gauss(0, 0.3), random.gauss(0, 0.04))
            along += plan.add(_one_of(random, _TRAFFIC), pose) + 1.5 + random.expovariate(1 / mean_gap)


def _roadside(plan: Plan, edge: Pose) -> None:
    """From a road's `edge` towards its left: parked cars, a pavement, a boundary, and buildings."""
    random = plan.random
    if random.random() < 0.6:
        angle = random.choice([0, 0, 0, math.pi / 2, random.uniform(0.6, 1.2)])
        edge = edge.moved(0, _parked_row(plan, edge, angle, plan.reach))

    width = random.uniform(1, 6)
    if random.random() < 0.75:
        slab = upright((2 * plan.reach, width + random.choice([0, 20]), random.uniform(0.05, 0.2)))
        plan.pave(slab, edge.moved(0, slab.size[1] / 2))
    mean_gap = random.uniform(1.5, 10)
    along = -plan.reach
    while along < plan.reach:
        pose = edge.moved(along, random.uniform(0.2, width), random.choice([0, math.pi, random.uniform(0, 6.3)]))
        _add_with_company(plan, _one_of(random, _ON_PAVEMENTS), pose)
        along += random.expovariate(1 / mean_gap)

    edge = edge.moved(0, width)
    if random.random() < 0.65:
        _frontage(plan, edge, scenery.barrier)
        edge = edge.moved(0, random.uniform(1, 7))
    if random.random() < 0.3:  # in driveways
        edge = edge.moved(0, _parked_row(plan, edge, math.pi / 2, plan.reach))
    if random.random() < 0.8:
        _frontage(plan, edge, random.choice([scenery.building, scenery.building, scenery.embankment]))


def _parked_row(plan: Plan, edge: Pose, angle: float, half_length: float) -> float:
    """Park along the left of `edge`, at an `angle` to it. Returns the row's depth."""
    random = plan.random
    depth = 2.1 * math.cos(angle) + 5 * math.sin(angle)
    taken_share = random.uniform(0.25, 1)
    along = random.uniform(0, 5) - half_length
    while along < half_length:
        length = 4.5
        if random.random() < taken_share:
            turn = angle + random.gauss(0, 0.04) + random.choice([0, math.pi])
            length = plan.add(_one_of(random, _PARKED), edge.moved(along, random.gauss(depth / 2, 0.15), turn))
        if angle:
            along += random.uniform(2.3, 2.9) / math.sin(angle)
        else:
            along += length + random.uniform(0.5, 2.5)
    return depth


def _frontage(plan: Plan, edge: Pose, make: Callable[[Random, float], Thing]) -> None:
    """Line the left of `edge` with stretches of something long, with gaps between them."""
    random = plan.random
    along = -plan.reach
    while along < plan.reach:
        length = 2.5 * 12 ** random.random()
        if plan.is_in_view(edge.moved(along + length / 2, 5), length / 2 + 8):
            thing = make(random, length)
            plan.place(thing, edge.moved(along + length / 2, thing.size[1] / 2 + random.uniform(0, 1)))
        along += length + random.choice([0.05, random.uniform(0.5, 12)])


def _car_park(plan: Plan, edge: Pose) -> None:
    random = plan.random
    half_length = random.uniform(5, 20)
    for row in range(random.randint(1, 4)):
        depth = _parked_row(plan, edge, math.pi / 2, half_length)
        edge = edge.moved(0, depth + 0.5 + 6 * (row % 2))


def _scatter(plan: Plan) -> None:
    """Things at any place and angle, and patches of grass."""
    random = plan.random
    area_share = plan.field_of_view / (2 * math.pi)
    for _ in range(round(random.uniform(30, 220) * area_share)):
        _add_with_company(plan, _one_of(random, _ANYWHERE), _somewhere(plan))
    for _ in range(round(random.uniform(0, 25) * area_share)):
        plan.place(scenery.barrier(random, random.uniform(1.5, 12)), _somewhere(plan))
    for _ in range(round(random.uniform(0, 25) * area_share)):
        size = (random.uniform(2, 20), random.uniform(1, 8), 0.05 * 10 ** random.random())
        grass = upright(size, Surface(depth=random.uniform(0.3, 4)), corner=size[1] / 2)
        plan.lay(Thing(size, [grass]), _somewhere(plan))


def _add_with_company(plan: Plan, make: Maker, pose: Pose) -> None:
    """People, bins and bicycles often come in groups."""
    random = plan.random
    plan.add(make, pose)
    while make in (people.pedestrian, people.two_wheeler, scenery.street_furniture) and random.random() < 0.4:
        pose = pose.moved(random.gauss(0, 0.4), random.uniform(0.7, 1.3), random.gauss(0, 0.2))
        plan.add(make, pose)


def _somewhere(plan: Plan) -> Pose:
    """A pose in view. Most are near, where there are enough points to learn from."""
    random = plan.random
    bearing = random.uniform(-0.5, 0.5) * plan.field_of_view
    distance = random.triangular(2, plan.reach, 0.25 * plan.reach)
    return Pose(0, 0, bearing).moved(distance, 0, random.uniform(-math.pi, math.pi))


def _one_of(random: Random, weights: dict[Maker, int]) -> Maker:
    return random.choices(list(weights), list(weights.values()))[0]
