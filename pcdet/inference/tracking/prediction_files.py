"""A folder of `pcdet predict`'s JSON files, as recordings."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pcdet.datasets.custom.layout import natural_order
from pcdet.errors import DataError
from pcdet.inference.tracking.live import Timing, scaled
from pcdet.inference.tracking.recording import DetectedRecording
from pcdet.inference.tracking.tracker import USUAL_PERIOD
from pcdet.inference.writers import StoredPrediction, read_prediction
from pcdet.io.ros.clouds import NANOSECONDS
from pcdet.structures import Boxes

Predictions = dict[str, StoredPrediction]  # by the files' paths below the folder, without the suffix


def read_sequences(folder: Path, files: Sequence[Path]) -> list[Predictions]:
    """Read the files, in natural order. Those of one folder of scans or of one recording are a sequence."""
    sequences: dict[tuple[Path, Path], Predictions] = defaultdict(dict)
    for path in sorted(files, key=lambda path: natural_order(path.as_posix())):
        stored = read_prediction(path)
        origin = stored.scan if "stamp_ns" in stored.header else stored.scan.parent
        sequences[path.parent, origin][path.relative_to(folder).with_suffix("").as_posix()] = stored
    return list(sequences.values())


def as_recording(predictions: Predictions, timing: Timing, scale: float) -> DetectedRecording:
    """Join one sequence's predictions, whose unit of length is `scale` metres.

    Raises:
        DataError: If the poses or the times do not fit.
    """
    stored = list(predictions.values())
    times, poses = timing.of(len(stored), scale)
    if times is None and "stamp_ns" in stored[0].header:
        stamps = [entry.header["stamp_ns"] for entry in stored]
        times = np.array([(stamp - stamps[0]) / NANOSECONDS for stamp in stamps])
        if (np.diff(times) <= 0).any():
            raise DataError("the clouds' stamps do not rise", path=stored[0].scan, fix="give --period instead")
    if times is None:
        times = USUAL_PERIOD * np.arange(len(stored))

    width = max(entry.objects.boxes.shape[1] for entry in stored)
    frames = []
    for frame, entry in enumerate(stored):
        boxes = np.full((len(entry.objects), width), np.nan)
        boxes[:, : entry.objects.boxes.shape[1]] = scaled(entry.objects.boxes, scale)
        frames.append(entry.objects.replace(boxes=boxes, frames=np.full(len(boxes), frame)))
    return DetectedRecording(Boxes.concatenate(frames), times, poses)
