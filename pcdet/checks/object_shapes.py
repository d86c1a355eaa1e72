"""What a person would see in the labels' sizes and headings: their unit, and where the boxes face."""

import math

import numpy as np

from pcdet.io.labels.boxes import name_key
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array, wrap_angle

UNIT_NAMES = {1.0: "metres", 0.01: "centimetres", 0.001: "millimetres"}  # by the metres in one

# The longest side, in metres, of classes that are longer than wide, and of some others.
_VEHICLE_LENGTHS = {
    **dict.fromkeys(("car", "vehicle", "sedan", "suv", "auto", "van", "pickup"), 4.5),
    **dict.fromkeys(("truck", "lorry", "bus", "trailer"), 8.0),
    **dict.fromkeys(("cyclist", "bicycle", "bike", "motorcycle", "motorbike", "motorcyclist"), 1.9),
}
_LONGEST_SIDES = _VEHICLE_LENGTHS | dict.fromkeys(("pedestrian", "person", "human", "people", "worker"), 1.7)
_SIZE_LATITUDE = 2.5  # the factor by which a class's usual size may differ from those

_SMALLEST_CAR = (1.4, 3.2, 1.2)  # width, length and height
_LARGEST_CAR = (2.3, 5.6, 2.2)
_MIN_WIDER_SHARE = 0.8
_MIN_WIDTH_RATIO = 1.2

_ALIGNED_WITHIN = 1e-3  # radians; nobody draws so exactly
_MIN_ALIGNED_SHARE = 0.95
_MIN_BOXES_FOR_ALIGNMENT = 5


def unit_by_names(labels: Boxes[Array]) -> float | None:
    """The metres in the unit of boxes with `names`, judged by the classes of a known size. None if there are none."""
    usual = _usual_sizes(labels.names, _LONGEST_SIDES)
    is_known = np.isfinite(usual)
    if not is_known.any():
        return None
    ratio = np.median(usual[is_known] / labels.boxes[is_known, 3:6].max(axis=1))
    for unit in UNIT_NAMES:
        if 1 / _SIZE_LATITUDE < ratio / unit < _SIZE_LATITUDE:
            return unit
    return None


def vehicles_are_wider_than_long(labels: Boxes[Array]) -> bool:
    """Whether nearly all are. A vehicle is known by its name, or by having a car's size."""
    if follow_the_axes(labels.boxes):  # then that only says which way they were driving
        return False
    is_vehicle = np.isfinite(_usual_sizes(labels.names, _VEHICLE_LENGTHS))
    if not is_vehicle.any():
        is_vehicle = _has_a_cars_size(labels.boxes)
        if 2 * is_vehicle.sum() <= len(labels):
            return False
    lengths, widths = labels.boxes[is_vehicle, 3:5].T
    return bool(np.mean(widths > _MIN_WIDTH_RATIO * lengths) >= _MIN_WIDER_SHARE)


def _usual_sizes(names: Array, sizes: dict[str, float]) -> Array:
    """`[N]`: the size for each name, or NaN."""
    distinct, positions = np.unique(names, return_inverse=True)
    return np.array([sizes.get(name_key(name), np.nan) for name in distinct.tolist()], float)[positions]


def _has_a_cars_size(boxes: Array) -> Array:
    """`[N]` bool, whichever way each faces."""
    sizes = np.column_stack([np.sort(boxes[:, 3:5], axis=1), boxes[:, 5]])
    return np.asarray(((sizes > _SMALLEST_CAR) & (sizes < _LARGEST_CAR)).all(axis=1))


def follow_the_axes(boxes: Array) -> bool:
    """Whether the headings of `boxes: [N, 7]` are whole quarter turns, as from a tool that cannot turn a box."""
    if len(boxes) < _MIN_BOXES_FOR_ALIGNMENT:
        return False
    is_aligned = np.abs(wrap_angle(boxes[:, 6], period=math.pi / 2)) < _ALIGNED_WITHIN
    return bool(is_aligned.mean() >= _MIN_ALIGNED_SHARE)


def true_flips(boxes: Array) -> list[str]:
    """For boxes that follow the axes: the axes to flip along that give no heading which the labels never have."""
    quarter_turns = set(np.rint(boxes[:, 6] / (math.pi / 2)).astype(int) % 4)
    flipped = {"x": {-turn % 4 for turn in quarter_turns}, "y": {(2 - turn) % 4 for turn in quarter_turns}}
    return [axis for axis, turns in flipped.items() if turns == quarter_turns]
