"""Scores any detector's `Objects` file against Waymo's labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pcdet.console import log
from pcdet.datasets.sequences.infos import SequenceInfos
from pcdet.datasets.sequences.preparation import read_recording_list
from pcdet.datasets.waymo.frames import NANOSECONDS_PER_TICK
from pcdet.datasets.waymo.segments import context_name, open_segments
from pcdet.datasets.waymo.source import PROCESSED_TAG
from pcdet.errors import DataError
from pcdet.evaluation.waymo.metric import evaluate_waymo
from pcdet.io.waymo.messages import CLASSES
from pcdet.io.waymo.objects import FrameKey, WaymoObjects, read_objects_file
from pcdet.structures.geometry import Array

_SPLIT_OF_FOLDER = {"training": "train", "validation": "val"}


def labels_of(infos: SequenceInfos, rows: Array) -> WaymoObjects:
    """The labels of some frames of the index, which are numbered by their positions in `rows`."""
    boxes, frames = infos.boxes_of(rows)
    types = np.array([CLASSES.index(name) if name in CLASSES else 0 for name in infos.class_names.tolist()], np.int8)
    return WaymoObjects.zeros(len(boxes))._replace(
        frames=frames.astype(np.int32),
        types=types[infos.classes[boxes]],
        boxes=infos.boxes[boxes, :7].astype(float),
        num_points=infos.num_points[boxes],
        difficulties=infos.difficulties[boxes],
    )


def evaluate_objects_file(labels_path: Path, predictions_path: Path, split: Path | None) -> dict[str, float]:
    """Score a file as Waymo's own tool does: on every frame that has labels or detections.

    Args:
        labels_path: An `Objects` file, the data set's folder, or that of one of its splits.
        predictions_path: An `Objects` file.
        split: A list of the segments to score, or with the data set's folder a split's name. By default `val`.

    Raises:
        DataError: If a file is malformed, or the two have no frame in common.
    """
    is_a_list = split is not None and (split.is_file() or not labels_path.is_dir())
    frame_numbers: dict[FrameKey, int] = {}
    if labels_path.is_dir():
        labels = _labels_of_folder(labels_path, None if is_a_list else split, frame_numbers)
    else:
        labels = read_objects_file(labels_path, frame_numbers)
    num_labelled = len(frame_numbers)
    detections = read_objects_file(predictions_path, frame_numbers)
    _check_values(labels, labels_path)
    _check_values(detections, predictions_path)
    if not (labels.num_points > 0).any():
        problem = "no label says that it has points, so none would count"
        raise DataError(problem, path=labels_path, fix="give labels that have num_lidar_points_in_box")

    if split is not None and is_a_list:
        listed = set(map(context_name, read_recording_list(split)))
        is_scored = np.array([name in listed for name, _ in frame_numbers])
        labels = labels.take(is_scored[labels.frames])
        detections = detections.take(is_scored[detections.frames])
    _report_coverage(labels, detections, num_labelled, predictions_path)
    return evaluate_waymo(labels, detections)


def _labels_of_folder(folder: Path, split: Path | None, frame_numbers: dict[FrameKey, int]) -> WaymoObjects:
    root = folder.resolve()
    name = str(split or "val")
    if root.name in _SPLIT_OF_FOLDER:
        name = _SPLIT_OF_FOLDER[root.name]
        root = root.parent
    infos, _ = open_segments(root, name, PROCESSED_TAG)
    names = infos.official_names[infos.recording_numbers].tolist()
    keys: Sequence[FrameKey] = list(zip(names, (infos.times // NANOSECONDS_PER_TICK).tolist(), strict=True))
    numbers = np.array([frame_numbers.setdefault(key, len(frame_numbers)) for key in keys], np.int32)
    labels = labels_of(infos, np.arange(len(infos)))
    return labels._replace(frames=numbers[labels.frames])


def _check_values(objects: WaymoObjects, path: Path) -> None:
    is_finite = np.isfinite(objects.boxes).all(axis=1) & np.isfinite(objects.scores)
    if not is_finite.all():
        raise DataError(f"object {is_finite.argmin() + 1} has a value that is not finite", path=path, fix="remove it")
    if ((objects.scores < 0) | (objects.scores > 1)).any():
        log.warning(f"{path}: some scores are outside 0 to 1, which is all that the metric's cut-offs cover")


def _report_coverage(labels: WaymoObjects, detections: WaymoObjects, num_labelled: int, path: Path) -> None:
    detected_frames = np.unique(detections.frames)
    unknown = np.count_nonzero(detected_frames >= num_labelled)
    if 0 < unknown == len(detected_frames):
        fix = "check the split, the context names, and that timestamps are in microseconds"
        raise DataError("none of its frames is among those of the labels", path=path, fix=fix)
    undetected = len(np.setdiff1d(labels.frames, detected_frames))
    if unknown or undetected:
        log.warning(
            f"{undetected:,} frames have labels but no detections, and {unknown:,} have detections but no labels. "
            "All of them are scored"
        )
