"""Finds the unit of a folder's labels from their sizes, and that of its scans from the labels."""

from collections.abc import Sequence

import numpy as np

from pcdet.autoconfig.scan_sample import SampledScan, labels_of
from pcdet.checks.object_shapes import UNIT_NAMES, unit_by_names
from pcdet.checks.subsampling import spread_over
from pcdet.console import log
from pcdet.datasets.box_points import box_masks
from pcdet.datasets.custom.project import Project
from pcdet.errors import DataError
from pcdet.structures import Boxes

# Of the objects' shortest sides. In between, they could be people in centimetres or parcels in millimetres.
_MOST_IN_METRES = 40
_LEAST_IN_MILLIMETRES = 500

_TRIED_SCANS = 8
_TRIED_BOXES = 50  # of each
_MIN_POINTS = 5  # in a box


def find_label_scale(project: Project) -> float:
    """The metres in a unit of the labels.

    Raises:
        DataError: If their sizes do not tell.
    """
    frames = [labels_of(frame) for frame in project.labelled]
    labels = Boxes.concatenate([Boxes(frame.boxes, names=frame.names) for frame in frames])
    scale = unit_by_names(labels)
    if scale is not None:
        return scale
    shortest_side = float(np.median(labels.boxes[:, 3:6].min(axis=1)))
    if shortest_side < _MOST_IN_METRES:
        return 1.0
    if shortest_side >= _LEAST_IN_MILLIMETRES:
        return 0.001
    problem = f"the boxes' shortest sides are about {shortest_side:.3g}, which leaves their unit open"
    raise DataError(problem, path=project.root, fix="give --unit m, cm or mm")


def find_scan_scale(scans: Sequence[SampledScan], label_scale: float) -> float:
    """The metres in a unit of the scans: the labels', unless far more boxes hold points under another."""
    labelled = [scan for scan in scans if scan.frame.has_objects]
    tried = [labelled[index] for index in spread_over(len(labelled), _TRIED_SCANS)]
    filled = {scale: sum(_filled_boxes(scan, scale, label_scale) for scan in tried) for scale in UNIT_NAMES}
    num_boxes = sum(len(labels_of(scan.frame).names[:_TRIED_BOXES]) for scan in tried)
    best = max(filled, key=filled.__getitem__)
    if filled[best] > max(2 * filled[label_scale], num_boxes / 2):
        return best
    return label_scale


def report_units(scan_scale: float, label_scale: float) -> None:
    """Say so if either is not the metre."""
    if scan_scale != 1 or label_scale != 1:
        log.info(f"The scans are in {UNIT_NAMES[scan_scale]}, and the labels in {UNIT_NAMES[label_scale]}")


def _filled_boxes(scan: SampledScan, scan_scale: float, label_scale: float) -> int:
    """A box that would hold most of the scan shows only that the scan has been shrunk into it."""
    centre = scan.centre * scan_scale
    xyz = (scan.cloud.xyz * scan_scale - centre).astype(np.float32)
    boxes = labels_of(scan.frame).boxes[:_TRIED_BOXES].copy()
    boxes[:, :6] *= label_scale
    boxes[:, :3] -= centre
    counts = [int(mask.sum()) for mask in box_masks(xyz, boxes.astype(np.float32))]
    return sum(_MIN_POINTS <= count < 0.9 * len(xyz) for count in counts)
