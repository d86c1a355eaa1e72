"""The check of a config against its data: in full for `pcdet check`, and quickly as training starts."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from pcdet.checks.findings import Finding, examine
from pcdet.checks.subsampling import spread_over
from pcdet.checks.survey import Survey, survey_split
from pcdet.console import log
from pcdet.datasets.loading.frame_dataset import FrameDataset
from pcdet.errors import DataError
from pcdet.experiment import Experiment
from pcdet.models import Detector
from pcdet.structures import Boxes
from pcdet.visualization.birds_eye import draw_views
from pcdet.visualization.view import View

_QUICK_SCANS = 24  # over all splits
_DRAWN_FRAMES = 3
_REPORTED_BY_THE_LOADER = ("unreadable", "empty_scans", "unsettled")  # kinds of findings


def check_quickly(model: Detector, *splits: FrameDataset) -> None:
    """Look at all labels and a few scans, and log each problem as a warning.

    Args:
        model: The detector that is about to be trained.
        *splits: The training frames, and then the test frames if there are any.
    """
    scans_per_split = _QUICK_SCANS // len(splits)
    surveys = [survey_split(split.source, split.pipeline, scans_per_split) for split in splits]
    findings = examine(surveys, model)
    problems = [finding for finding in findings if finding.serious and finding.kind not in _REPORTED_BY_THE_LOADER]
    for problem in problems:
        log.warning(str(problem))
    if problems:
        log.warning("Training goes on regardless. `pcdet check` looks at every frame, and draws some.")


def check_fully(experiment: Experiment, picture: Path) -> list[Finding]:
    """Look at every frame of both splits.

    Args:
        experiment: The config to check.
        picture: The PNG file for a few training frames.

    Returns:
        The problems, and then the notes.
    """
    model = experiment.build_model()
    train = survey_split(experiment.source(training=True), experiment.pipelines[True])
    test = survey_split(experiment.source(training=False), experiment.pipelines[False])
    for survey in (train, test):
        counts = ", ".join(f"{(survey.labels.names == name).sum()} {name}" for name in experiment.class_names)
        log.info(f"{survey.source.split}: {len(survey.source)} frames, with {counts}")

    findings = [*_unusable_detections([train, test]), *examine([train, test], model)]
    suspects = {finding.frames[0] for finding in findings if finding.serious and finding.frames}
    _draw_frames(train, suspects, picture)
    return findings


def _unusable_detections(surveys: Sequence[Survey]) -> Iterator[Finding]:
    """Open each split's 2D detections, as training would."""
    for survey in surveys:
        try:
            if survey.pipeline.camera_loader is not None:
                survey.pipeline.camera_loader.attach(survey.source)
        except DataError as error:
            yield Finding("detections_2d", True, f"{error.path}: {error.problem}", error.fix or "")


def _draw_frames(survey: Survey, suspects: Collection[str], path: Path) -> None:
    """Draw the frames that a problem names, and fill up with an even spread of the others."""
    source = survey.source
    readable = [scan.index for scan in survey.scans]
    if not readable:
        return
    suspected = [scan.index for scan in survey.scans if scan.frame_id in suspects]
    spread = [readable[position] for position in spread_over(len(readable), _DRAWN_FRAMES)]
    candidates = list(dict.fromkeys(suspected + spread))

    views = []
    for index in candidates[:_DRAWN_FRAMES]:
        scene = source.load(index)
        labels = Boxes(scene.boxes, names=scene.names)
        views.append(View(f"frame {scene.frame_id}", scene.points, labels, cameras=scene.cameras))
    draw_views(views, source.settings.point_cloud_range, f"Frames of {source.split}, within the model's range", path)
    log.info(f"Sample frames are in {path}")
