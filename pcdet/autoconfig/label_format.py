"""Where label files could be in several formats, finds the one under which their boxes hold their points."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pcdet.autoconfig.scan_sample import SampledScan
from pcdet.checks.label_conventions import count_points_by_convention, wins_and_losses
from pcdet.checks.subsampling import spread_over
from pcdet.console import log
from pcdet.datasets.custom.project import Frame, Project
from pcdet.datasets.custom.readings import are_alike
from pcdet.errors import DataError
from pcdet.structures.geometry import Array

_SAMPLED_SCANS = 30
_MAX_BOXES = 100  # of each scan
_DECISIVE_GAIN = 1.3  # in points, if no box at all fits the other format better


def settle_formats(
    project: Project, read: Callable[[Sequence[Frame]], list[SampledScan]], label_scale: float
) -> Project:
    """Leave each frame only the readings that fit its points.

    Args:
        project: The folder.
        read: Reads some frames' scans, in metres.
        label_scale: The metres in a unit of the labels.

    Raises:
        DataError: If the points do not decide.
    """
    while ambiguous := [frame for frame in project.frames if frame.is_ambiguous]:
        names = list(ambiguous[0].readings)
        frames = [frame for frame in ambiguous if list(frame.readings) == names]
        scans = read([frames[index] for index in spread_over(len(frames), _SAMPLED_SCANS)])
        best = _best_format(names, scans, label_scale)
        log.info(f"The labels could be {' or '.join(names)}. As {best}, their boxes fit the points best")
        project = project.with_frames(
            [frame.narrowed_to([best]) if list(frame.readings) == names else frame for frame in project.frames]
        )
    return project


def _best_format(names: list[str], scans: Sequence[SampledScan], label_scale: float) -> str:
    counts = {name: np.concatenate([_held_points(scan, name, label_scale) for scan in scans]) for name in names}
    best = max(names, key=lambda name: counts[name].sum())
    rivals = [
        name
        for name in names
        if not all(are_alike(scan.frame.readings[best], scan.frame.readings[name]) for scan in scans)
    ]
    undecided = [name for name in rivals if not _beats(counts[best], counts[name])]
    if undecided:
        problem = f"the labels could be {' or '.join([best, *undecided])}, and the points do not decide"
        fix = "name one with --label_format; docs/label-formats.md says which tool writes which"
        if not counts[best].any():
            fix += ". Labels in a camera's frame need their calibration in calib/"
        raise DataError(problem, path=scans[0].frame.label_file, fix=fix)
    return best


def _held_points(scan: SampledScan, name: str, label_scale: float) -> Array:
    """`[_MAX_BOXES]`: the points above the ground in each box, padded with 0."""
    counts = np.zeros(_MAX_BOXES, int)
    xyz, boxes = scan.centred(scan.frame.readings[name].boxes[:_MAX_BOXES], label_scale)
    counts[: len(boxes)] = count_points_by_convention(xyz, boxes)[:, 0]
    return counts


def _beats(counts: Array, rival_counts: Array) -> bool:
    """One of the two is right, so this needs less evidence than a change of convention does."""
    wins, losses = wins_and_losses(counts, rival_counts)
    if wins and not losses and counts.sum() > _DECISIVE_GAIN * rival_counts.sum():
        return True
    return wins > 0 and wins - losses >= 2 * math.sqrt(wins + losses)
