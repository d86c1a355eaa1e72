"""The submission's Feather file, and the scoring of any detector's against the logs of a split."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from pcdet.console import log, track
from pcdet.datasets.argoverse2.logs import CENTRE, QUATERNION, SIZE, boxes_of, log_names, read_annotations, read_poses
from pcdet.datasets.sequences.preparation import read_recording_list
from pcdet.errors import DataError, first_few
from pcdet.evaluation.argoverse2.metric import CATEGORIES, Log, evaluate_argoverse2
from pcdet.evaluation.argoverse2.region import Region
from pcdet.io.arrow import read_feather, write_feather
from pcdet.io.documents import expecting
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array


def write_submission(path: Path, detections: Boxes[Array], log_ids: Array) -> None:
    """Write boxes that have `scores`, `times`, `names` in upper case, and `logs`, which are positions in `log_ids`."""
    boxes = detections.boxes.astype(float)
    zeros = np.zeros(len(boxes))
    quaternion = (np.cos(boxes[:, 6] / 2), zeros, zeros, np.sin(boxes[:, 6] / 2))
    columns = dict(zip((*CENTRE, *SIZE, *QUATERNION), (*boxes[:, :6].T, *quaternion), strict=True))
    columns["score"] = detections.scores.astype(float)
    columns["log_id"] = log_ids.astype(object)[detections.logs]
    columns["timestamp_ns"] = detections.times
    columns["category"] = detections.names
    write_feather(path, columns)


def region_test(log_folder: Path, region: Region) -> Callable[[Boxes[Array]], Array]:
    """Make the function that tells which of a log's boxes are in its region of interest."""

    def is_in_region(objects: Boxes[Array]) -> Array:
        times, rows = np.unique(objects.times, return_inverse=True)
        return region.holds(objects.boxes, read_poses(log_folder, times)[rows])

    return is_in_region


def evaluate_submission(split_folder: Path, path: Path, listed: Path | None) -> dict[str, float]:
    """Score a file as `av2` does: on every sweep that has labels or detections.

    Args:
        split_folder: The logs, with their annotations, poses and maps.
        path: The submission.
        listed: A list of the logs to score. By default, all are.

    Raises:
        DataError: If a file is missing or malformed, or a detection is of no log there.
    """
    names = log_names(split_folder)
    if not any((split_folder / name / "annotations.feather").is_file() for name in names):
        raise DataError("there is no labelled log here", path=split_folder, fix="give a folder like sensor/val")
    detections, log_ids = _read_submission(path)
    if listed is not None:
        names = sorted(read_recording_list(listed))
    elif unknown := sorted(set(log_ids) - set(names)):
        problem = f"it has detections for logs that {split_folder} lacks: {first_few(unknown):.200}"
        raise DataError(problem, path=path, fix="give that split's folder, or list the logs to score with --split")
    if undetected := sorted(set(names) - set(log_ids)):
        log.warning(f"{len(undetected)} logs have no detections, and are scored all the same: {first_few(undetected)}")

    def logs() -> Iterator[Log]:
        for name in track(names, "Scoring logs", len(names)):
            folder = split_folder / name
            labels = read_annotations(folder)
            own = detections[detections.logs == (log_ids.index(name) if name in log_ids else -1)]
            yield Log(labels[labels.num_points > 0], own, region_test(folder, Region(folder)))

    return evaluate_argoverse2(logs())


def _read_submission(path: Path) -> tuple[Boxes[Array], list[str]]:
    table = read_feather(path, (*CENTRE, *SIZE, *QUATERNION, "score", "log_id", "timestamp_ns", "category"))
    with expecting("a submission for Argoverse 2", path):
        if table["timestamp_ns"].dtype.kind == "f":
            raise ValueError("its timestamps are floats, which have lost their last digits")
        log_ids, logs = np.unique(table["log_id"], return_inverse=True)
        detections = Boxes(
            boxes_of(table),
            names=np.char.upper(table["category"].astype(str)),
            scores=table["score"].astype(float),
            times=table["timestamp_ns"].astype(np.int64),
            logs=logs,
        )
        if not np.isfinite(detections.boxes).all() or not np.isfinite(detections.scores).all():
            raise ValueError("it has a value that is not finite")
    if unscored := sorted(set(np.unique(detections.names).tolist()) - set(CATEGORIES)):
        log.warning(f"{path}: these categories are not scored: {first_few(unscored):.200}")
    return detections, log_ids.tolist()
