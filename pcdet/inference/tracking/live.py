"""Tracks a predictor's detections while it goes through a sequence."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.errors import DataError
from pcdet.inference.predictor import Predictor, Threshold
from pcdet.inference.scan_sequences import Scan, ScanSequence
from pcdet.inference.tracking.tracker import USUAL_PERIOD, Tracker
from pcdet.io.poses import read_poses
from pcdet.io.ros.clouds import NANOSECONDS, stamp_of
from pcdet.structures import Boxes
from pcdet.structures.geometry import Array


class Timing(NamedTuple):
    """What the user says of when and where the scans were taken.

    Attributes:
        period: The seconds between scans. It replaces any other times.
        poses: A file with a line for each scan.
    """

    period: float | None
    poses: Path | None

    def of(self, num_scans: int, scale: float) -> tuple[Array | None, Array | None]:
        """The times `[F]` in seconds and the poses `[F, 4, 4]` in metres, each if it is given.

        Args:
            num_scans: How many the sequence has.
            scale: The metres in a unit of the scans, and so of the poses.

        Raises:
            DataError: If the file is malformed, or has not a line for each scan.
        """
        times = None
        matrices = None
        if self.poses is not None:
            matrices, nanoseconds = read_poses(self.poses)
            if len(matrices) != num_scans:
                problem = f"the file has {len(matrices)} poses, for {num_scans} scans"
                raise DataError(problem, path=self.poses, fix="give a line for each scan, in order")
            matrices[:, :3, 3] *= scale
            if nanoseconds is not None:
                times = (nanoseconds - nanoseconds[0]) / NANOSECONDS
        if self.period is not None:
            times = self.period * np.arange(num_scans)
        return times, matrices


def scaled(boxes: Array, factor: float) -> Array:
    """Boxes `[N, 7 or 9]` in another unit of length."""
    factors = np.full(boxes.shape[1], factor)
    factors[6] = 1
    return boxes * factors


class LiveTracking:
    """One sequence's tracker, with the scans' times and poses."""

    def __init__(self, predictor: Predictor, sequence: ScanSequence, threshold: Threshold, timing: Timing) -> None:
        if threshold is None or isinstance(threshold, str):
            threshold = predictor.suggested_thresholds
        self._tracker = Tracker(threshold)
        self._scale = predictor.scale
        self._times, self._poses = timing.of(len(sequence.paths), predictor.scale)

    def follow(self, objects: Boxes[Array], scan: Scan) -> Boxes[Array]:
        """The detections that are in trusted tracks, with the field `track_ids`."""
        pose = None if self._poses is None else self._poses[scan.number]
        boxes = scaled(objects.boxes, self._scale)
        try:
            tracks = self._tracker.update(boxes, objects.names, objects.scores, time=self._time_of(scan), pose=pose)
        except DataError as error:
            raise DataError(f"{scan.name}: {error.problem}", path=scan.path, fix=error.fix) from error
        return objects[tracks.rows].replace(track_ids=tracks.track_ids)

    def _time_of(self, scan: Scan) -> float:
        if self._times is not None:
            return float(self._times[scan.number])
        if scan.message is not None:
            return stamp_of(scan.message) / NANOSECONDS
        return USUAL_PERIOD * scan.number
