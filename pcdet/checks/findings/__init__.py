"""What in a survey would cost a model its accuracy, and the fix for each.

A check is a function that yields findings, and has a line in `examine`.
"""

from collections.abc import Sequence

from pcdet.checks.findings import cameras, config_fit, geometry, labels, scans
from pcdet.checks.findings.finding import Finding
from pcdet.checks.survey import Survey
from pcdet.models import Detector

__all__ = ["Finding", "examine"]


def examine(surveys: Sequence[Survey], model: Detector) -> list[Finding]:
    """Run every check.

    Args:
        surveys: That of the training frames, and then that of the test frames if there are any.
        model: The config's detector.

    Returns:
        The problems, and then the notes.
    """
    all_scans = []
    for survey in surveys:
        all_scans += survey.scans
    train = surveys[0]
    settings = train.source.settings

    # A wrong convention may be why vehicles are wider than long.
    conventions = list(labels.wrong_convention(all_scans, settings)) or list(geometry.sideways_vehicles(train))
    findings = [
        *labels.doubts(train),
        *scans.unreadable_scans(surveys),
        *scans.empty_scans(all_scans),
        *cameras.unreadable_images(all_scans),
        *cameras.blind_cameras(all_scans),
        *labels.unknown_names(surveys),
        *labels.unlabelled_classes(train),
        *labels.unvalidated_classes(surveys),
        *labels.few_frames(train),
        *conventions,
        *geometry.wrong_unit(train),
        *geometry.tilted_ground(all_scans, settings),
        *geometry.untrue_augmentations(train),
        *labels.boxes_without_points(all_scans),
        *config_fit.range_coverage(surveys, all_scans),
        *scans.unscaled_intensity(all_scans, settings),
        *scans.extreme_values(all_scans, settings),
        *config_fit.anchor_coverage(train, model),
        *config_fit.voxel_cap(surveys),
        *scans.frames_in_both_splits(surveys),
    ]
    problems = [finding for finding in findings if finding.serious]
    notes = [finding for finding in findings if not finding.serious]
    return problems + notes
