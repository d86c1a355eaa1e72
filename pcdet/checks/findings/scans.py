"""Checks of the scans: whether they can be read, hold sane values, and belong to one split only."""

from collections.abc import Iterator, Sequence

import numpy as np

from pcdet.checks.extremes import find_extremes
from pcdet.checks.findings.finding import Finding
from pcdet.checks.survey import ScanFacts, Survey
from pcdet.datasets import DataSettings

# Where a usual scan's 99th percentile of intensity may lie.
_MIN_TOP_INTENSITY = 0.02
_MAX_TOP_INTENSITY = 2


def unreadable_scans(surveys: Sequence[Survey]) -> Iterator[Finding]:
    """Scans that cannot be read. The first one's error stands for all."""
    errors = []
    for survey in surveys:
        errors += survey.unreadable
    if errors:
        first = errors[0]
        text = f"{len(errors)} scans are unreadable. {first.path}: {first.problem}"
        yield Finding("unreadable", serious=True, text=text, fix=first.fix or "")


def empty_scans(scans: Sequence[ScanFacts]) -> Iterator[Finding]:
    """Scans that can be read, but give the model nothing."""
    frames = [scan.frame_id for scan in scans if scan.num_points == 0]
    if frames:
        text = f"{len(frames)} scans have no finite point"
        yield Finding("empty_scans", serious=True, text=text, fix="export them again", frames=frames)


def unscaled_intensity(scans: Sequence[ScanFacts], settings: DataSettings) -> Iterator[Finding]:
    """Intensities that do not spread from 0 to 1, in a data set that has a key to scale them."""
    quantiles = [scan.intensity for scan in scans if np.isfinite(scan.intensity).all()]
    if not settings.has_conventions or not quantiles:
        return
    median, top = np.median(quantiles, axis=0)
    is_clipped = settings.scan_settings.intensity_range is not None and median == 1
    if is_clipped or not _MIN_TOP_INTENSITY <= top <= _MAX_TOP_INTENSITY:
        text = f"intensities should spread from 0 to 1, but their median is {median:.3g} and they reach {top:.3g}"
        fix = "set DATA_CONFIG.SCANS.INTENSITY_RANGE to the files' lowest and highest, or do not use intensity"
        yield Finding("intensity", serious=True, text=text, fix=fix)


def extreme_values(scans: Sequence[ScanFacts], settings: DataSettings) -> Iterator[Finding]:
    """Features in which a few scans are far beyond the rest."""
    frames = [scan.frame_id for scan in scans]
    for extreme in find_extremes(frames, [scan.magnitudes for scan in scans]):
        text = (
            f"extreme values of {extreme.feature} would wreck BatchNorm's statistics: {len(extreme.frames)} of "
            f"{len(frames)} scans go up to {extreme.largest:.3g}, where most stay within {extreme.usual:.3g}"
        )
        fix = "correct or remove those points, or take those frames out of the split"
        if settings.has_conventions and extreme.feature == "intensity":
            fix += "; or set DATA_CONFIG.SCANS.INTENSITY_RANGE, which clips them"
        yield Finding("extreme_values", serious=True, text=text, fix=fix, frames=extreme.frames)


def frames_in_both_splits(surveys: Sequence[Survey]) -> Iterator[Finding]:
    """Test frames that are also trained on: the same stored frame, or a copy of its scan."""
    if len(surveys) < 2:
        return
    train, test = surveys
    train_locations = {train.source.location(index) for index in range(len(train.source))}
    same_frames = []
    for index, frame_id in enumerate(test.source.frame_ids):
        if test.source.location(index) in train_locations:
            same_frames.append(frame_id)

    train_fingerprints = {scan.fingerprint for scan in train.scans if scan.num_points}
    copies = [scan.frame_id for scan in test.scans if scan.fingerprint in train_fingerprints]

    frames = list(dict.fromkeys(same_frames + copies))
    if not frames:
        return
    text = f"{len(frames)} frames are in both splits"
    if len(frames) > len(same_frames):
        text += ", some under another name"
    text += ", so AP will look too good"
    fix = f"take them out of {test.source.split} or {train.source.split}"
    has_no_choice = len(train.source) == len(test.source) == len(same_frames) == 1
    if has_no_choice:
        fix = "label more scans"
    yield Finding("frames_in_both_splits", serious=not has_no_choice, text=text, fix=fix, frames=frames)
