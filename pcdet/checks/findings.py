"""What in a survey would cost a model its accuracy, and the fix for each."""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pcdet.checks.anchor_fit import best_overlaps, fitting_anchor
from pcdet.checks.extremes import find_extremes
from pcdet.checks.label_conventions import MEANINGS, better_reading, changed_flags
from pcdet.checks.preflight import describe_span
from pcdet.checks.survey import Survey
from pcdet.config.yaml_format import format_value
from pcdet.datasets.custom import CustomSource
from pcdet.datasets.scene import within
from pcdet.errors import first_few
from pcdet.io.labels.boxes import name_key
from pcdet.models import Detector
from pcdet.models.dense_heads.anchor_head import AnchorHead
from pcdet.structures.geometry import Array


class Finding(NamedTuple):
    kind: str
    serious: bool  # otherwise a note
    text: str
    fix: str = ""
    frames: Sequence[str] = ()

    def __str__(self) -> str:
        examples = f" (in {first_few(self.frames)})" if self.frames else ""
        return f"{self.text}{examples}" + (f"\n  fix: {self.fix}" if self.fix else "")


def examine(surveys: Sequence[Survey], model: Detector) -> list[Finding]:
    """`surveys` are of the training frames, and then of the test frames if there are any. Problems come first."""
    found = [
        *_unreadable(surveys),
        *_names(surveys),
        *_conventions(surveys),
        *_empty_boxes(surveys),
        *_range(surveys),
        *_intensity(surveys),
        *_extreme_values(surveys),
        *_anchors(surveys[0], model),
        *(finding for own in surveys for finding in _voxel_cap(own)),
        *_overlap(surveys),
    ]
    return sorted(found, key=lambda finding: not finding.serious)


def _unreadable(surveys: Sequence[Survey]) -> Iterator[Finding]:
    if errors := [error for own in surveys for error in own.unreadable]:
        first = errors[0]
        yield Finding(
            "unreadable", True, f"{len(errors)} scans are unreadable. {first.path}: {first.problem}", first.fix or ""
        )
    if empty := [frame for own in surveys for frame in own.frames([scan for scan in own.scans if not scan.points])]:
        yield Finding("empty_scans", True, f"{len(empty)} scans have no finite point", "export them again", empty)


def _names(surveys: Sequence[Survey]) -> Iterator[Finding]:
    source, classes = surveys[0].source, surveys[0].source.class_names
    counts = Counter(name for own in surveys for name in own.names.tolist())
    ignored, is_custom = set(map(name_key, surveys[0].convention.ignore)), isinstance(source, CustomSource)
    if unknown := [name for name, _ in counts.most_common() if name not in classes and name_key(name) not in ignored]:
        keys = {name_key(name): name for name in classes}
        close = {name: keys[key] for name in unknown for key in difflib.get_close_matches(name_key(name), keys, 1, 0.8)}
        listed = first_few([f"{name} ({counts[name]})" for name in unknown], 8)
        fix = "add them to CLASS_NAMES, or spell them as the labels do" if close or is_custom else ""
        if is_custom:
            merge, ignore = format_value(close or {unknown[0]: classes[0]}), format_value(unknown[:8])
            fix = f"add them to CLASS_NAMES; or in DATA_CONFIG.LABELS set RENAME: {merge}, or IGNORE: {ignore}"
        yield Finding(
            "unknown_names", bool(fix), f"names that match no class, and so count as background: {listed}", fix
        )
    if source.has_index and (absent := [name for name in classes if not (surveys[0].names == name).any()]):
        text = f"classes with no label in {source.split}: {first_few(absent, 8)}"
        yield Finding("unlabelled_classes", True, text, "take them out of CLASS_NAMES, or spell them as the labels do")


def _conventions(surveys: Sequence[Survey]) -> Iterator[Finding]:
    counts = [scan.readings for own in surveys for scan in own.scans if scan.readings is not None]
    current = surveys[0].convention
    if (verdict := better_reading(counts, current)) is None:
        return
    changes = changed_flags(current, verdict.reading)
    for key, value in changes.items():
        text = (
            f"the labels fit the points better if {'' if value else 'it is not so that '}{MEANINGS[key]}: "
            f"{verdict.boxes} boxes then hold {verdict.fit:.0%} of their points, against {verdict.fit_before:.0%} now"
        )
        fix = f"in DATA_CONFIG.LABELS set {format_value(changes)}"
        yield Finding(
            key.lower(), True, text, fix if isinstance(surveys[0].source, CustomSource) else "correct the labels"
        )


def _empty_boxes(surveys: Sequence[Survey]) -> Iterator[Finding]:
    empty = {own.source.frame_ids[scan.index_]: scan.box_points[:, 0] == 0 for own in surveys for scan in own.scans}
    count, total = sum(int(own.sum()) for own in empty.values()), sum(map(len, empty.values()))
    if count:
        frames = sorted((frame for frame, own in empty.items() if own.any()), key=lambda frame: -empty[frame].sum())
        serious = count > 0.1 * total + 1 or any(own.all() and len(own) >= 4 for own in empty.values())
        fix = "check that labels and scans belong together, in the same frame and unit; remove boxes of hidden objects"
        yield Finding("boxes_without_points", serious, f"{count} of {total} boxes are without points", fix, frames)


def _range(surveys: Sequence[Survey]) -> Iterator[Finding]:
    source, scans = surveys[0].source, [scan for own in surveys for scan in own.scans if scan.points]
    bounds, wanted = source.settings.point_cloud_range, np.concatenate([_of_classes(own) for own in surveys])
    now = f"POINT_CLOUD_RANGE has {describe_span(np.reshape(bounds, (2, 3)))}"
    outside = 1 - within(wanted, bounds).mean() if len(wanted) else 0
    if outside:
        text = f"{outside:.1%} of the labels are outside the range. Their centres have {describe_span(wanted[:, :3])}"
        # A benchmark's usual range is meant to leave out its far labels.
        serious = outside > (0.05 if isinstance(source, CustomSource) else 0.3)
        yield Finding("labels_outside_range", bool(serious), text, f"widen the range to cover them; {now}")
    if not scans:
        return
    share = sum(scan.in_range for scan in scans) / sum(scan.points for scan in scans)
    held, kept = np.concatenate([scan.box_points[scan.box_in_range] for scan in scans]).sum(0)
    serious = share < 0.1 or kept < 0.8 * held or (share < 0.6 and outside > 0.05)
    if serious or share < 0.6:
        span = describe_span(np.median([scan.bounds for scan in scans], axis=0))
        objects = f", and so are {1 - kept / held:.0%} of those on objects within it" if kept < held else ""
        text = f"{1 - share:.0%} of the points are outside the range{objects}. Most have {span}"
        yield Finding("points_outside_range", bool(serious), text, f"move the range to where the objects are; {now}")


def _of_classes(own: Survey) -> Array:
    return own.boxes[np.isin(own.names, own.source.class_names)]


def _intensity(surveys: Sequence[Survey]) -> Iterator[Finding]:
    source, values = surveys[0].source, np.array([scan.intensity for own in surveys for scan in own.scans])
    if not isinstance(source, CustomSource) or len(values := values[np.isfinite(values).all(-1)]) == 0:
        return
    (middle, top), scaled = np.median(values, axis=0), source.settings.scans.intensity_range
    if top > 2 or top < 0.02 or (scaled and middle == 1):
        text = f"intensities should spread from 0 to 1, but their median is {middle:.3g} and they reach {top:.3g}"
        fix = "set DATA_CONFIG.SCANS.INTENSITY_RANGE to the files' lowest and highest, or do not use intensity"
        yield Finding("intensity", True, text, fix)


def _extreme_values(surveys: Sequence[Survey]) -> Iterator[Finding]:
    frames = [frame for own in surveys for frame in own.frames(own.scans)]
    magnitudes = [scan.magnitudes for own in surveys for scan in own.scans]
    for extreme in find_extremes(frames, magnitudes):
        text = (
            f"extreme values of {extreme.feature} would wreck BatchNorm's statistics: {len(extreme.frames)} of "
            f"{len(frames)} scans go up to {extreme.largest:.3g}, where most stay within {extreme.usual:.3g}"
        )
        fix = "correct or remove those points, or take those frames out of the split"
        if isinstance(surveys[0].source, CustomSource) and extreme.feature == "intensity":
            fix += "; or set DATA_CONFIG.SCANS.INTENSITY_RANGE, which clips them"
        yield Finding("extreme_values", True, text, fix, extreme.frames)


def _anchors(own: Survey, model: Detector) -> Iterator[Finding]:
    head, shares = model.dense_head, []
    for entry in head.settings.anchor_generator_config if isinstance(head, AnchorHead) else ():
        boxes = own.boxes[(own.names == entry.class_name) & within(own.boxes, head.layout.grid.point_range)]
        if len(boxes) == 0:
            continue
        overlaps, name = best_overlaps(boxes, entry, head.layout), entry.class_name
        shares.append(f"{name} {np.mean(overlaps >= entry.matched_threshold):.0%}")
        middles = [bottom + size[2] / 2 for bottom in entry.anchor_bottom_heights for size in entry.anchor_sizes]
        apart, near = np.median(np.abs(boxes[:, 2:3] - middles).min(1)), np.mean(overlaps >= entry.unmatched_threshold)
        fix = f"for {name} use {format_value(fitting_anchor(boxes))}, or use a CenterHead"
        if near < 0.3:
            text = f"the anchors of {name} match nearly nothing: a label's best IoU is {np.median(overlaps):.2f} or so"
            yield Finding("anchors", True, text, fix)
        elif apart > 0.8 * np.median(boxes[:, 5]):
            yield Finding(
                "anchors", True, f"the anchors of {name} do not match in height: they are {apart:.2f} m off", fix
            )
    if shares:
        yield Finding("anchor_shares", False, f"labels with an anchor above matched_threshold: {', '.join(shares)}")


def _voxel_cap(own: Survey) -> Iterator[Finding]:
    cap = (own.pipeline.layout.voxel_caps or (0, 0))[1]
    if over := sorted((scan for scan in own.scans if scan.voxels > cap), key=lambda scan: -scan.voxels):
        lost = sum(1 - cap / scan.voxels for scan in over) / len(own.scans)
        frames = f"{len(over)} of {len(own.scans)} frames of {own.source.split}"
        text = f"{frames} hit the voxel cap of {cap:,}, and {lost:.0%} of all voxels are lost"
        fix = f"raise MAX_NUMBER_OF_VOXELS to {over[0].voxels:,}, or use a larger VOXEL_SIZE"
        yield Finding("voxel_cap", lost > 0.15, text, fix, own.frames(over))


def _overlap(surveys: Sequence[Survey]) -> Iterator[Finding]:
    if len(surveys) < 2:
        return
    train, test = surveys
    files = set(map(train.source.scan_file, range(len(train.source))))
    shared = [frame for index, frame in enumerate(test.source.frame_ids) if test.source.scan_file(index) in files]
    prints = {scan.fingerprint for scan in train.scans if scan.points}
    copies = test.frames([scan for scan in test.scans if scan.fingerprint in prints])
    if both := list(dict.fromkeys(shared + copies)):
        renamed = ", some under another name" * (len(both) > len(shared))
        text = f"{len(both)} frames are in both splits{renamed}, so AP will look too good"
        yield Finding(
            "frames_in_both_splits", True, text, f"take them out of {test.source.split} or {train.source.split}", both
        )
