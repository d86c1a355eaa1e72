"""The check of a config against its data."""

from pathlib import Path

from pcdet.checks.findings import Finding, examine
from pcdet.checks.scan_profile import spread_over
from pcdet.checks.survey import Survey, survey
from pcdet.console import log
from pcdet.datasets.loading.frame_dataset import FrameDataset
from pcdet.datasets.scene import finite_points
from pcdet.experiment import Experiment
from pcdet.models import Detector
from pcdet.structures.boxes import FrameBoxes
from pcdet.visualization.birds_eye import View, draw_views

_QUICK_SCANS, _DRAWN_FRAMES = 24, 3


def check_quickly(model: Detector, *splits: FrameDataset) -> None:
    """All labels and a few scans. Problems are warnings; an unreadable scan is reported when it is loaded."""
    surveys = [survey(own.source, own.pipeline, _QUICK_SCANS // len(splits)) for own in splits]
    problems = [own for own in examine(surveys, model) if own.serious and own.kind not in ("unreadable", "empty_scans")]
    for problem in problems:
        log.warning(str(problem))
    if problems:
        log.warning("Training goes on regardless. `pcdet check` looks at every frame, and draws some.")


def check_fully(experiment: Experiment, picture: Path) -> list[Finding]:
    model = experiment.build_model()
    surveys = [survey(experiment.source(training), experiment.pipelines[training]) for training in (True, False)]
    for own in surveys:
        counts = ", ".join(f"{(own.names == name).sum()} {name}" for name in experiment.class_names)
        log.info(f"{own.source.split}: {len(own.source)} frames, with {counts}")
    findings = examine(surveys, model)
    _draw(surveys[0], [frame for finding in findings if finding.serious for frame in finding.frames[:1]], picture)
    return findings


def _draw(own: Survey, suspects: list[str], path: Path) -> None:
    """Frames that a problem names come first."""
    source, readable = own.source, [scan.index_ for scan in own.scans]
    spread = [readable[place] for place in spread_over(len(readable), _DRAWN_FRAMES)]
    views = []
    for index in list(dict.fromkeys([i for i in readable if source.frame_ids[i] in suspects] + spread))[:_DRAWN_FRAMES]:
        scene = source.scene(index, finite_points(source.points(index)))
        views.append(View(f"frame {scene.frame_id}", scene.points, FrameBoxes(scene.boxes, scene.names)))
    if views:
        draw_views(
            views, source.settings.point_cloud_range, f"Frames of {source.split}, within the model's range", path
        )
        log.info(f"Sample frames are in {path}")
