"""Checks of the config against the data: its range, its anchors and its cap on voxels."""

from collections.abc import Iterator, Sequence

import numpy as np

from pcdet.checks.anchor_fit import best_anchor_ious, fitting_anchor
from pcdet.checks.findings.finding import Finding
from pcdet.checks.preflight import describe_range, describe_span
from pcdet.checks.survey import ScanFacts, Survey
from pcdet.config.yaml_format import format_value
from pcdet.datasets.scene import within
from pcdet.models import Detector
from pcdet.models.dense_heads.anchor_head import AnchorHead
from pcdet.models.targets.anchors import AnchorSettings
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

# The share of the labels that may be outside the range. A benchmark's usual range is meant to leave out its far ones.
_MAX_LABELS_OUTSIDE = 0.05
_MAX_CURATED_LABELS_OUTSIDE = 0.3

# Shares of the points that are in the range. A sensor sees much further than objects are labelled, so few may be.
_USUAL_POINTS_IN_RANGE = 0.6
_MIN_POINTS_IN_RANGE = 0.1
_MIN_OBJECT_POINTS_IN_RANGE = 0.8

_MIN_LABELS_NEAR_ANCHORS = 0.3  # the share whose best IoU reaches `unmatched_threshold`
_MAX_ANCHOR_HEIGHT_ERROR = 0.8  # of the labels' height
_MAX_VOXELS_LOST = 0.15  # as a share


def range_coverage(surveys: Sequence[Survey], scans: Sequence[ScanFacts]) -> Iterator[Finding]:
    """Labels and points that POINT_CLOUD_RANGE leaves out."""
    source = surveys[0].source
    point_range = source.settings.point_cloud_range
    labels = Boxes.concatenate([survey.labels for survey in surveys])
    centres = labels.boxes[np.isin(labels.names, source.class_names), :3]

    labels_outside = 0.0
    if len(centres):
        labels_outside = float(1 - within(centres, point_range).mean())
    if labels_outside:
        limit = _MAX_LABELS_OUTSIDE
        if source.curated:
            limit = _MAX_CURATED_LABELS_OUTSIDE
        text = f"{labels_outside:.1%} of the labels are outside the range. Their centres have {describe_span(centres)}"
        fix = f"widen the range to cover them; POINT_CLOUD_RANGE has {describe_range(point_range)}"
        yield Finding("labels_outside_range", serious=labels_outside > limit, text=text, fix=fix)

    scans_with_points = [scan for scan in scans if scan.num_points]
    if scans_with_points:
        yield from _points_outside_range(scans_with_points, point_range, labels_outside)


def _points_outside_range(
    scans: Sequence[ScanFacts], point_range: Sequence[float], labels_outside: float
) -> Iterator[Finding]:
    """Losing many points is a problem if objects are cut or lost with them, or if hardly any are left."""
    share_in_range = sum(scan.num_in_range for scan in scans) / sum(scan.num_points for scan in scans)
    gt_boxes = Boxes.concatenate([scan.gt_boxes for scan in scans])
    objects = gt_boxes[gt_boxes.centre_in_range]
    object_points = int(objects.num_points.sum())
    object_points_in_range = int(objects.num_in_range.sum())

    loses_many = share_in_range < _USUAL_POINTS_IN_RANGE
    loses_nearly_all = share_in_range < _MIN_POINTS_IN_RANGE
    cuts_objects = object_points_in_range < _MIN_OBJECT_POINTS_IN_RANGE * object_points
    loses_objects_too = loses_many and labels_outside > _MAX_LABELS_OUTSIDE
    serious = loses_nearly_all or cuts_objects or loses_objects_too
    if not (serious or loses_many):
        return

    text = f"{1 - share_in_range:.0%} of the points are outside the range"
    if object_points_in_range < object_points:
        text += f", and so are {1 - object_points_in_range / object_points:.0%} of those on objects within it"
    usual_bounds = np.median([scan.bounds for scan in scans], axis=0)
    text += f". Most have {describe_span(usual_bounds)}"
    fix = f"move the range to where the objects are; POINT_CLOUD_RANGE has {describe_range(point_range)}"
    yield Finding("points_outside_range", serious=serious, text=text, fix=fix)


def anchor_coverage(train: Survey, model: Detector) -> Iterator[Finding]:
    """How well the anchors of each anchor head fit the training labels. A detector may have no such head."""
    for module in model.modules():
        if isinstance(module, AnchorHead):
            yield from _coverage_of_head(train, module)


def _coverage_of_head(train: Survey, head: AnchorHead) -> Iterator[Finding]:
    labels = train.labels[within(train.labels.boxes, train.source.settings.point_cloud_range)]
    matched_shares = []
    for anchors in head.settings.anchor_generator_config:
        gt_boxes = labels.boxes[labels.names == anchors.class_name]
        if len(gt_boxes) == 0:
            continue
        ious = best_anchor_ious(gt_boxes, anchors, head.layout)
        matched_shares.append(f"{anchors.class_name} {np.mean(ious >= anchors.matched_threshold):.0%}")
        yield from _misfit_anchors(anchors, gt_boxes, ious)
    if matched_shares:
        text = f"labels with an anchor above matched_threshold: {', '.join(matched_shares)}"
        yield Finding("anchor_shares", serious=False, text=text)


def _misfit_anchors(anchors: AnchorSettings, gt_boxes: Array, ious: Array) -> Iterator[Finding]:
    """One class's anchors, if they are of the wrong size; or at the wrong height, which their IoU does not show."""
    name = anchors.class_name
    fix = f"for {name} use {format_value(fitting_anchor(gt_boxes))}, or use a CenterHead"
    if np.mean(ious >= anchors.unmatched_threshold) < _MIN_LABELS_NEAR_ANCHORS:
        text = f"the anchors of {name} match nearly nothing: a label's best IoU is {np.median(ious):.2f} or so"
        yield Finding("anchors", serious=True, text=text, fix=fix)
        return

    centre_heights = []
    for bottom in anchors.anchor_bottom_heights:
        centre_heights += [bottom + height / 2 for _, _, height in anchors.anchor_sizes]
    height_error = np.median(np.abs(gt_boxes[:, 2:3] - centre_heights).min(1))
    if height_error > _MAX_ANCHOR_HEIGHT_ERROR * np.median(gt_boxes[:, 5]):
        text = f"the anchors of {name} do not match in height: they are {height_error:.2f} m off"
        yield Finding("anchors", serious=True, text=text, fix=fix)


def voxel_cap(surveys: Sequence[Survey]) -> Iterator[Finding]:
    """Frames that lose voxels to MAX_NUMBER_OF_VOXELS, for each split. A pipeline may make no voxels."""
    for survey in surveys:
        caps = survey.pipeline.layout.voxel_caps
        if caps is None:
            continue
        _, cap = caps
        over_cap = [scan for scan in survey.scans if scan.num_voxels > cap]
        if not over_cap:
            continue
        over_cap.sort(key=lambda scan: scan.num_voxels, reverse=True)

        share_lost = sum(1 - cap / scan.num_voxels for scan in over_cap) / len(survey.scans)
        how_many = f"{len(over_cap)} of {len(survey.scans)} frames of {survey.source.split}"
        yield Finding(
            "voxel_cap",
            serious=share_lost > _MAX_VOXELS_LOST,
            text=f"{how_many} hit the voxel cap of {cap:,}, and {share_lost:.0%} of all voxels are lost",
            fix=f"raise MAX_NUMBER_OF_VOXELS to {over_cap[0].num_voxels:,}, or use a larger VOXEL_SIZE",
            frames=[scan.frame_id for scan in over_cap],
        )
