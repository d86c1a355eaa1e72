"""Reads a folder for a config. One from pcdet 0.1 keeps its meaning, or is told what has been corrected."""

from pathlib import Path

from pcdet.datasets.conventions import LabelSettings
from pcdet.datasets.custom.project import Frame, Project, read_project
from pcdet.errors import DataError

_FIX = "run `pcdet init` again, and train anew; or confirm this with DATA_CONFIG.LABELS.FORMAT: {}"


def read_for_config(root: Path, settings: LabelSettings, crops_to_view: bool) -> tuple[Project, list[DataError]]:
    """Read a folder's labels as a config says.

    Args:
        root: The folder.
        settings: The block `LABELS`.
        crops_to_view: The key `FOV_POINTS_ONLY`.

    Returns:
        The folder, and the doubts about whether the config fits it.
    """
    project = read_project(root, settings.format, settings.folder)
    frames = [frame for frame in project.labelled if frame.has_objects]
    doubts = _misreadings(frames)
    if crops_to_view:
        doubts += _unknown_view(frames)

    changed = next((frame for frame in frames if _earlier_format(frame) != _format(frame)), None)
    if changed is not None:
        doubts += _changed_format(changed, settings)
    if settings.has_flags and not settings.format:  # they were fitted to the earlier reading, and would spoil any other
        if changed is not None:
            project = read_project(root, list(dict.fromkeys(map(_earlier_format, frames))), settings.folder)
        project = project.with_frames([frame.narrowed_to(list(frame.readings)[:1]) for frame in project.frames])
    return project, [*project.doubts, *doubts]


def _format(frame: Frame) -> str:
    return next(iter(frame.readings))


def _earlier_format(frame: Frame) -> str:
    if frame.earlier is None:
        return _format(frame)
    return frame.earlier.format


def _changed_format(frame: Frame, settings: LabelSettings) -> list[DataError]:
    now = _format(frame)
    earlier = _earlier_format(frame)
    if not settings.has_flags:
        problem = f"the labels are read as {now}, where pcdet 0.1 misread them as {earlier}"
        return [DataError(problem, path=frame.label_file, fix=_FIX.format(now))]
    if settings.swap_length_width and (now, earlier) == ("cvat_tracklets", "datumaro_tracklets"):
        return []  # that flag is the whole difference
    problem = (
        f"the labels look like {now}. They are read as {earlier}, as in pcdet 0.1, "
        "since the flags in LABELS may have been fitted to that"
    )
    return [DataError(problem, path=frame.label_file, fix="run `pcdet init` again")]


def _misreadings(frames: list[Frame]) -> list[DataError]:
    for frame in frames:
        if frame.earlier is not None and frame.earlier.misreading:
            problem = f"pcdet 0.1 {frame.earlier.misreading}, so a config or a model from then may not fit"
            return [DataError(problem, path=frame.label_file, fix=_FIX.format(_format(frame)))]
    return []


def _unknown_view(frames: list[Frame]) -> list[DataError]:
    for frame in frames:
        if frame.camera is not None and not frame.camera.has_image_size:
            problem = "without images the camera's view is unknown, so the scans are not cropped to it"
            return [DataError(problem, path=frame.scan.parent.parent, fix="add the images, or remove FOV_POINTS_ONLY")]
    return []
