"""ONCE's `result.pkl`, and the scoring of any detector's against the data set's labels."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pcdet.console import log
from pcdet.datasets.once.sequences import description_file, read_sequence, split_sequences, with_leading_zeros
from pcdet.datasets.sequences.preparation import read_recording_list
from pcdet.errors import DataError, first_few
from pcdet.evaluation.once.metric import OnceMetric, evaluate_once
from pcdet.io.atomic import atomic_write
from pcdet.io.documents import expecting
from pcdet.io.pickles import read_pickle
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array

NO_DETECTIONS = Boxes(np.zeros((0, 7)), names=np.zeros(0, str), scores=np.zeros(0))

_WHAT = "a result file of ONCE"


def write_submission(path: Path, frames: Mapping[str, Boxes[Array]]) -> None:
    """Write a zip file that holds `result.pkl`, from each frame's detections under its id."""
    records = [
        {"name": frame.names, "score": frame.scores, "boxes_3d": frame.boxes[:, :7], "frame_id": frame_id}
        for frame_id, frame in frames.items()
    ]
    # numpy 1 knows its own module only under this name, and numpy 2 under both. Protocol 3 has the name as a line.
    content = pickle.dumps(records, protocol=3).replace(b"cnumpy._core.", b"cnumpy.core.")
    with atomic_write(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("result.pkl", content)


def listed_frames(path: Path) -> list[str]:
    """Read the ids of a result file's frames."""
    with expecting(_WHAT, path):
        return [str(record["frame_id"]) for record in read_pickle(path)]


def evaluate_result_file(root: Path, path: Path, split: Path | None, settings: OnceMetric) -> dict[str, float]:
    """Score a result file. Its frames are found by their ids, and one that it lacks counts as having no detections.

    Args:
        root: The data set's folder.
        path: The file.
        split: A list of sequences, or a split's name. By default `val`.
        settings: The variant of the metric.

    Raises:
        DataError: If a file is missing or malformed, or the two have no frame in common.
    """
    if split is not None and split.is_file():
        sequences = with_leading_zeros(read_recording_list(split))
    else:
        sequences = split_sequences(root, str(split or "val"))
    frames = [frame for name in sequences for frame in read_sequence(description_file(root, name))]
    labels = {frame.scan: frame.objects for frame in frames if frame.objects is not None}
    detections = _read_results(path)

    if labels.keys().isdisjoint(detections):
        raise DataError(
            "none of its frames is a labelled one of the split", path=path, fix="name its split with --split"
        )
    if missing := [frame_id for frame_id in labels if frame_id not in detections]:
        log.warning(f"{len(missing)} labelled frames are not in {path}, and count as empty: {first_few(missing)}")
    if others := [frame_id for frame_id in detections if frame_id not in labels]:
        log.warning(f"{len(others)} frames of {path} have no labels, and are not scored: {first_few(others):.200}")
    paired = [detections.get(frame_id, NO_DETECTIONS) for frame_id in labels]
    return evaluate_once(list(labels.values()), paired, settings)


def _read_results(path: Path) -> dict[str, Boxes[Array]]:
    records = read_pickle(path)
    with expecting(_WHAT, path):
        frames = {str(record["frame_id"]): _detections(record) for record in records}
        if len(frames) < len(records):
            raise ValueError("it has a frame twice")
    return frames


def _detections(record: dict[str, Any]) -> Boxes[Array]:
    names = np.array(record["name"], str)
    if len(names) == 0:
        return NO_DETECTIONS
    boxes = np.array(record["boxes_3d"], float)[:, :7].reshape(len(names), 7)
    scores = np.array(record["score"], float).reshape(len(names))
    if not np.isfinite(boxes).all() or not np.isfinite(scores).all():
        raise ValueError(f"frame {record['frame_id']} has a value that is not finite")
    return Boxes(boxes, names=names, scores=scores)
