"""Cars, vans, trucks and buses. Much of a real car gives no return: its glass, and its paint if that is dark."""

from random import Random
from typing import NamedTuple

from pcdet.datasets.town.parts import MATT, Part, Surface, Thing, Vector, rod, wheel

Span = tuple[float, float]  # a value is drawn between these


class _Style(NamedTuple):
    """A kind of car. `bonnet` and `boot` are shares of the length, and `belt`, where the glass begins, of the height.

    `windscreen` and `rear_window` are how far those lean in, for each metre that they rise.
    """

    share: float
    length: Span
    height: Span
    bonnet: Span
    boot: Span
    belt: Span
    windscreen: Span
    rear_window: Span
    has_panels: bool = False


_STYLES = {
    "city car": _Style(0.08, (2.7, 3.7), (1.42, 1.6), (0.12, 0.22), (0.01, 0.03), (0.58, 0.66), (1, 1.6), (0.2, 0.7)),
    "hatchback": _Style(0.25, (3.6, 4.4), (1.38, 1.58), (0.18, 0.27), (0.01, 0.05), (0.6, 0.68), (1.3, 2), (0.5, 1.3)),
    "saloon": _Style(0.22, (4.1, 5.0), (1.3, 1.52), (0.22, 0.3), (0.08, 0.18), (0.62, 0.7), (1.4, 2.1), (1.2, 2.1)),
    "estate": _Style(0.12, (4.2, 4.9), (1.42, 1.58), (0.22, 0.29), (0.01, 0.03), (0.6, 0.68), (1.4, 2), (0.5, 1.2)),
    "SUV": _Style(0.17, (4.1, 5.2), (1.58, 1.92), (0.21, 0.28), (0.01, 0.03), (0.6, 0.68), (0.9, 1.7), (0.2, 1)),
    "minivan": _Style(0.07, (4.1, 5.2), (1.6, 1.95), (0.12, 0.2), (0.01, 0.02), (0.55, 0.64), (1.2, 1.9), (0.1, 0.5)),
    "pickup": _Style(0.04, (5, 5.9), (1.7, 2), (0.22, 0.27), (0.3, 0.4), (0.62, 0.7), (0.8, 1.4), (0.05, 0.3)),
    "van": _Style(0.05, (4.4, 6), (1.85, 2.6), (0.1, 0.17), (0, 0.01), (0.5, 0.58), (0.7, 1.3), (0, 0.15), True),
}
_DARK_SHARE = 0.35  # of the vehicles


def car(random: Random) -> Thing:
    """A passenger car, a pickup or a van."""
    [style] = random.choices(list(_STYLES.values()), [style.share for style in _STYLES.values()])
    length = random.uniform(*style.length)
    height = random.uniform(*style.height)
    width = 0.72 + 0.16 * length + 0.2 * height + random.uniform(-0.13, 0.13)
    size = (length, width, height)
    belt = height * random.uniform(*style.belt)
    front = length * (0.5 - random.uniform(*style.bonnet))
    back = length * (random.uniform(*style.boot) - 0.5)

    paint = _paint(random)
    parts = _body(random, size, belt, length / 2 - front, paint)
    parts += _cabin(random, style, size, (back, front), belt, paint)
    axle = length / 2 - random.uniform(0.15, 0.21) * length
    parts += _wheels(random, [-axle, axle], width, diameter=0.3 + 0.22 * height, tread=0.21)
    for side in (-1, 1):
        parts.append(Part((front - 0.45, side * (width / 2 + 0.05), belt + 0.06), (0.1, 0.2, 0.13), paint))
    return Thing((length + 0.04, width + 0.04, height + 0.02), parts, "car")


def _body(random: Random, size: Vector, belt: float, bonnet: float, paint: Surface) -> list[Part]:
    """All below the glass, with the lamps and the number plates, which return rays whatever the paint."""
    length, width, height = size
    floor = random.uniform(0.1, 0.17) * height
    nose = belt - random.uniform(0.12, 0.36)
    corner = random.uniform(0.25, 0.65)
    edge = random.uniform(0.06, 0.2)
    lower_taper = (random.uniform(0, 0.12), random.uniform(0, 0.1), 0.0)
    upper_taper = (bonnet * random.uniform(0.4, 1), random.uniform(0.02, 0.2), random.uniform(0.02, 0.07))
    upper_size = (length - 0.12, width - 0.02, belt - nose + edge)
    parts = [
        Part((0, 0, (floor + nose) / 2), (length, width, nose - floor), paint, corner, edge, lower_taper),
        Part((0, 0, belt - upper_size[2] / 2), upper_size, paint, corner, edge / 2, upper_taper),
    ]
    for end, lamp_height in ((1, nose - 0.08), (-1, belt - 0.18)):
        parts.append(Part((end * (length / 2 - 0.04), 0, random.uniform(0.4, nose)), (0.06, 0.5, 0.13)))
        for side in (-1, 1):
            centre = (end * (length / 2 - 0.3), side * (width / 2 - 0.27), lamp_height)
            parts.append(Part(centre, (0.36, 0.38, 0.15), corner=0.15))
    return parts


def _cabin(random: Random, style: _Style, size: Vector, ends: Span, belt: float, paint: Surface) -> list[Part]:
    """The glass between `ends` along x, with the roof, the pillars, and the seats that show through."""
    _, width, height = size
    back, front = ends
    rise = height - belt - 0.05
    front_lean = rise * random.uniform(*style.windscreen)
    back_lean = rise * random.uniform(*style.rear_window)
    side_lean = random.uniform(0.1, 0.22)
    base = (front - back, width - 0.12, rise)
    middle = (front + back) / 2
    glass = Part((middle, 0, belt + rise / 2), base, _glass(random), 0.35, 0.03, (front_lean, back_lean, side_lean))

    roof_size = (base[0] - front_lean - back_lean + 0.25, base[1] - 2 * side_lean + 0.06, 0.13)
    roof_centre = (middle + (back_lean - front_lean) / 2, 0, height - 0.065)
    parts = [glass, Part(roof_centre, roof_size, paint, 0.25, 0.04, (0.2, 0.15, 0.07))]

    pillars = (
        (front - 0.2, front - front_lean - 0.05, 0.08),
        (middle - 0.1, middle - 0.2, 0.12),
        (back + 0.2, back + back_lean + 0.1, random.uniform(0.12, 0.26)),
    )
    for side in (-1, 1):
        for foot, top, thickness in pillars:
            y = (base[1] - thickness) / 2
            parts.append(rod((foot, side * y, belt), (top, side * (y - side_lean), height - 0.15), thickness, paint))
        seat = Surface(absorbed=random.uniform(0.1, 0.8))
        parts.append(Part((middle, side * 0.36, belt + 0.12), (0.2, 0.4, 0.4), seat, 0.08, 0.08, (0, 0, 0.08)))
    if style.has_panels:
        hold = base[0] - front_lean - random.uniform(0.3, 0.8)
        centre = (back + hold / 2, 0, (belt + height) / 2 - 0.05)
        parts.append(Part(centre, (hold, width - 0.06, rise + 0.15), paint, 0.15, 0.1, (0, back_lean, side_lean)))
    return parts


def truck(random: Random) -> Thing:
    """A cab, and a box, a tank or a flat bed behind it."""
    length = random.triangular(5.5, 13, 6.5)
    width = random.uniform(2.1, 2.55)
    cab_height = random.uniform(2.2, 3.2)
    cab_length = random.uniform(1.6, 2.4)
    floor = random.uniform(0.8, 1.2)
    paint = _paint(random)

    cab_x = (length - cab_length) / 2
    belt = 0.6 * cab_height
    lean = random.uniform(0.1, 0.8)
    glass_size = (cab_length, width - 0.15, cab_height - belt)
    parts = [
        Part((cab_x, 0, belt / 2 + 0.2), (cab_length, width - 0.1, belt - 0.4), paint, 0.25, 0.08),
        Part((cab_x, 0, (belt + cab_height) / 2), glass_size, _glass(random), 0.2, 0.05, (lean, 0, 0.1)),
        Part((cab_x - lean / 2, 0, cab_height - 0.12), (cab_length - lean, width - 0.3, 0.24), paint, 0.2, 0.1),
        Part((0, 0, floor - 0.25), (length - 0.2, width - random.uniform(0.1, 1.2), 0.4), Surface(absorbed=0.3)),
    ]
    load_height = random.choice([random.uniform(0.3, 1.2), random.uniform(1.8, 2.8), random.uniform(1.8, 2.8)])
    load_size = (length - cab_length - 0.15, width, load_height)
    roundness = random.choices([0.03, 0.7], [5, 1])[0]
    parts.append(Part(((load_size[0] - length) / 2, 0, floor + load_height / 2), load_size, MATT, roundness, roundness))
    axles = [length / 2 - 1.2, -0.28 * length]
    if length > 8:
        axles.append(-0.28 * length - 1.2)
    parts += _wheels(random, axles, width, diameter=0.85 * floor, tread=0.4)
    return Thing((length, width + 0.05, max(cab_height, floor + load_height)), parts, "truck")


def bus(random: Random) -> Thing:
    """A long body with a band of windows."""
    length = random.uniform(8, 13)
    width = random.uniform(2.35, 2.6)
    height = random.uniform(2.9, 3.6)
    sill = random.uniform(1.1, 1.8)
    lintel = height - random.uniform(0.4, 0.7)
    paint = _paint(random)
    parts = [
        Part((0, 0, sill / 2 + 0.15), (length, width, sill - 0.3), paint, 0.3, 0.05),
        Part((0, 0, (sill + lintel) / 2), (length - 0.05, width - 0.04, lintel - sill), _glass(random), 0.3),
        Part((0, 0, (lintel + height) / 2), (length - 0.1, width - 0.04, height - lintel), paint, 0.3, 0.15),
        Part((0.1 - length / 2, 0, height / 2 + 0.15), (0.2, width - 0.2, height - 0.5), paint),
    ]
    for number in range(8):
        x = (number / 7 - 0.5) * (length - 0.5)
        for side in (-1, 1):
            parts.append(Part((x, side * (width / 2 - 0.06), (sill + lintel) / 2), (0.14, 0.1, lintel - sill), paint))
    parts += _wheels(random, [length / 2 - 2.4, 3 - length / 2], width, diameter=0.98, tread=0.3)
    return Thing((length, width + 0.05, height), parts, "bus")


def _wheels(random: Random, axles: list[float], width: float, diameter: float, tread: float) -> list[Part]:
    rubber = Surface(absorbed=random.uniform(0, 0.6))
    return [wheel(x, side * (width - tread) / 2, diameter, tread, rubber) for x in axles for side in (-1, 1)]


def _paint(random: Random) -> Surface:
    if random.random() < _DARK_SHARE:
        return Surface(absorbed=random.uniform(0.15, 0.85), gloss=random.uniform(0.6, 1))
    return Surface(absorbed=random.uniform(0, 0.1), gloss=random.uniform(0, 0.7))


def _glass(random: Random) -> Surface:
    return Surface(transparent=random.uniform(0.1, 0.9), absorbed=random.triangular(0, 1, 1), gloss=random.random())
