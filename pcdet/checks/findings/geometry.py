"""Checks of what a person would see at a glance: a wrong unit, a tilted scene, and boxes that face oddly."""

from collections.abc import Iterator, Sequence

import numpy as np

from pcdet.checks.findings.finding import Finding
from pcdet.checks.ground import common_tilt, levelling_angles, tilt_degrees
from pcdet.checks.label_conventions import sideways_remedy
from pcdet.checks.object_shapes import (
    UNIT_NAMES,
    follow_the_axes,
    true_flips,
    unit_by_names,
    vehicles_are_wider_than_long,
)
from pcdet.checks.survey import ScanFacts, Survey
from pcdet.config.yaml_format import format_value
from pcdet.datasets import DataSettings

_TURNING_STEPS = ("random_world_rotation", "random_local_rotation")


def wrong_unit(train: Survey) -> Iterator[Finding]:
    """Cars that are thousands of metres long."""
    unit = unit_by_names(train.labels)
    if unit is None or unit == 1:
        return
    fix = "convert the data to metres"
    if train.source.settings.has_conventions:
        fix = f"run `pcdet init` again; or set SCALE: {unit} in DATA_CONFIG.SCANS and LABELS, with the range in metres"
    yield Finding("units", serious=True, text=f"by their sizes, the labels are in {UNIT_NAMES[unit]}", fix=fix)


def tilted_ground(scans: Sequence[ScanFacts], settings: DataSettings) -> Iterator[Finding]:
    """A ground that slopes alike in most scans. Upright boxes fit badly then, and a rotation lifts objects off it."""
    sampled = [scan for scan in scans if scan.is_sampled]
    if not sampled or not settings.has_conventions:
        return
    boxes = np.concatenate([scan.gt_boxes.boxes for scan in sampled])
    normal = common_tilt([scan.ground_normal for scan in sampled], boxes)
    if normal is None:
        return
    angles = levelling_angles(normal @ settings.scan_settings.mounting.level_from_sensor)
    fix = f"run `pcdet init` again; or set DATA_CONFIG.SCANS.ROTATION: {format_value(list(angles))}, and fit the range"
    text = f"the ground is tilted by {tilt_degrees(normal):.0f} degrees"
    yield Finding("tilted_ground", serious=True, text=text, fix=fix)


def sideways_vehicles(train: Survey) -> Iterator[Finding]:
    """Vehicles that are wider than long."""
    if not vehicles_are_wider_than_long(train.labels):
        return
    settings = train.source.settings
    fix = "give each box's length first, along its heading"
    if settings.has_conventions:
        counts = [scan.convention_counts for scan in train.scans if scan.convention_counts is not None]
        key, value = sideways_remedy(counts, settings.label_settings)
        fix = f"in DATA_CONFIG.LABELS set {format_value({key: value})}"
    yield Finding("wider_than_long", serious=True, text="the vehicles are wider than long", fix=fix)


def untrue_augmentations(train: Survey) -> Iterator[Finding]:
    """Boxes that follow the axes, with augmentations that give them headings which no label has."""
    boxes = train.labels.boxes[np.isin(train.labels.names, train.source.class_names)]
    if not follow_the_axes(boxes):
        return
    augmentor = train.source.settings.data_augmentor
    untrue = []
    for step in augmentor.aug_config_list:
        name = step["NAME"]
        if name in augmentor.disable_aug_list:
            continue
        if name in _TURNING_STEPS and np.any(step.get("WORLD_ROT_ANGLE", step.get("LOCAL_ROT_ANGLE"))):
            untrue.append(name)
        if name == "random_world_flip":
            untrue += [f"the flip along {axis}" for axis in step["ALONG_AXIS_LIST"] if axis not in true_flips(boxes)]
    if untrue:
        text = "the boxes follow the axes, so the model would be trained on headings that no label has"
        fix = f"take {' and '.join(untrue)} out of AUG_CONFIG_LIST"
        yield Finding("axis_aligned_boxes", serious=True, text=text, fix=fix)
