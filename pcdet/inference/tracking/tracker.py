"""The online tracker."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pcdet.errors import ConfigError, DataError
from pcdet.inference.tracking.association import Association, Observations
from pcdet.structures.geometry import Array, transform_points

USUAL_PERIOD = 0.1  # seconds between scans
MAX_BOXES = 2_000  # in a scan; each is compared with each track

Thresholds = float | Mapping[str, float]


class Tracks(NamedTuple):
    """The detections of one scan that belong to trusted tracks, in the order in which they were given.

    Attributes:
        boxes: float64 `[M, 7 or 9]`, as they were given.
        names: `[M]` class names.
        scores: `[M]` the detections' confidences.
        track_ids: int64 `[M]`, from 1. An object keeps its id, and no other ever gets it.
        velocities: `[M, 2]` metres per second along the scan's x and y, as the tracker estimates them. They are over
            the ground if there are poses, and else relative to the sensor.
        rows: `[M]` the positions among the detections that were given.
    """

    boxes: Array
    names: Array
    scores: Array
    track_ids: Array
    velocities: Array
    rows: Array


class Tracker:
    """Gives each object one id through a recording. It takes any detector's boxes, scan by scan.

    Give it the weak detections too. They start no track, but carry one through the scans in which its object is hard
    to see. Each class is followed on its own.

    ```python
    tracker = Tracker(predictor.suggested_thresholds)
    for scan in scans:
        tracks = tracker.update(*predictor(scan))
    ```

    Args:
        score_threshold: The score that a detection needs to start a track, and that a track's mean must keep for it
            to be shown. It is one number on the detector's own scale, or one for each class name.
    """

    def __init__(self, score_threshold: Thresholds = 0.3) -> None:
        self._score_threshold = score_threshold
        self._association = Association()
        self._labels: dict[str, int] = {}
        self._time: float | None = None
        self._has_poses = False

    def update(
        self,
        boxes: ArrayLike,
        names: ArrayLike,
        scores: ArrayLike,
        *,
        time: float | None = None,
        pose: ArrayLike | None = None,
    ) -> Tracks:
        """Take in the next scan's detections. Call it for a scan without any, too.

        Args:
            boxes: `[N, 7]`: the centre, the length, width and height in metres, and the heading, with z up. `[N, 9]`
                adds the velocity over the ground along x and y in metres per second, which may be NaN.
            names: `[N]` class names.
            scores: `[N]` confidences.
            time: The scan's time in seconds, from any start. By default it is 0.1 s after the last.
            pose: `[4, 4]` from the scan's frame to a fixed one whose z is up. Give it for every scan or for none. For
                a sensor that stands still, it is the identity.

        Returns:
            The detections that belong to trusted tracks, with their ids.

        Raises:
            DataError: If the arguments are malformed, or the time does not advance. The tracks then stay as they were.
            ConfigError: If there are thresholds by class, and a class has none.
        """
        tracks, is_trusted = self._follow(boxes, names, scores, time, pose)
        return Tracks(*(values[is_trusted] for values in tracks))

    def _follow(
        self, boxes: ArrayLike, names: ArrayLike, scores: ArrayLike, time: float | None, pose: ArrayLike | None
    ) -> tuple[Tracks, Array]:
        """Every detection that is in a track, and whether that is trusted so far."""
        boxes, names, scores = _checked_detections(boxes, names, scores)
        world_from_scan = self._checked_pose(pose)
        thresholds = thresholds_of(names, self._score_threshold)
        seconds = self._advance_clock(time)
        self._has_poses = pose is not None

        labels = np.array([self._labels.setdefault(name, len(self._labels)) for name in names.tolist()], np.int64)
        seen = Observations(_in_world(boxes, world_from_scan), labels, scores, scores >= thresholds)
        track_rows = self._association.step(seen, seconds, self._has_poses)

        rows = np.flatnonzero(track_rows >= 0)
        records = self._association.tracks[track_rows[rows]]
        velocities = self._association.motion.velocity[track_rows[rows]] @ world_from_scan[:2, :2]
        tracks = Tracks(boxes[rows], names[rows], scores[rows], records["id"].copy(), velocities, rows)
        return tracks, reaches(records["score_sum"] / records["hits"], thresholds[rows])

    def _checked_pose(self, pose: ArrayLike | None) -> Array:
        if self._time is not None and self._has_poses != (pose is not None):
            raise DataError("some scans have a pose, and others have none", fix="give one for every scan, or for none")
        if pose is None:
            return np.eye(4)
        matrix = np.asarray(pose, float)
        if matrix.shape not in ((4, 4), (3, 4)) or not np.isfinite(matrix).all():
            raise DataError("the pose is not a finite 4 x 4 matrix", fix="give the motion from the scan to the world")
        return matrix

    def _advance_clock(self, time: float | None) -> float:
        """The seconds since the last scan."""
        last = self._time
        if time is None:
            time = (last or 0.0) + USUAL_PERIOD
        if not math.isfinite(time) or (last is not None and time <= last):
            problem = f"a scan's time is {time} s, and that of the one before {last} s"
            raise DataError(problem, fix="give the scans in order, with their own times or a fixed --period")
        self._time = time
        return 0.0 if last is None else time - last


def thresholds_of(names: Array, score_threshold: Thresholds) -> Array:
    """`[N]`: the threshold of each of these classes, rounded as a score would be."""
    if not isinstance(score_threshold, Mapping):
        return np.full(len(names), score_threshold, np.float32)
    try:
        return np.array([score_threshold[name] for name in names.tolist()], np.float32)
    except KeyError as error:
        raise ConfigError(f"there is no score threshold for {error}", fix="give one for each class") from None


def reaches(mean_scores: Array, thresholds: Array) -> Array:
    """Compare in float32, so that the mean of scores that all equal the threshold is not below it."""
    return mean_scores.astype(np.float32) >= thresholds


def _checked_detections(boxes: ArrayLike, names: ArrayLike, scores: ArrayLike) -> tuple[Array, Array, Array]:
    geometry = np.asarray(boxes, float)
    if geometry.shape == (0,):
        geometry = geometry.reshape(0, 7)
    class_names = np.asarray(names, str)
    confidences = np.asarray(scores, np.float32)
    is_table = geometry.ndim == 2 and geometry.shape[1] in (7, 9)
    if not is_table or not class_names.shape == confidences.shape == geometry.shape[:1]:
        shapes = ", ".join(str(list(values.shape)) for values in (geometry, class_names, confidences))
        raise DataError(f"the boxes, names and scores have the shapes {shapes}", fix="give [N, 7 or 9], [N] and [N]")
    if len(geometry) > MAX_BOXES:
        raise DataError(f"a scan has more than {MAX_BOXES:,} boxes to track", fix="leave out the weakest")
    is_finite = np.isfinite(geometry[:, :7]).all() and np.isfinite(confidences).all() and not np.isinf(geometry).any()
    if not is_finite or (geometry[:, 3:6] <= 0).any():
        raise DataError("a box or a score is not finite, or a size is not positive", fix="leave that box out")
    return geometry, class_names, confidences


def _in_world(boxes: Array, world_from_scan: Array) -> Array:
    """`[N, 9]`, without the heading, which matching does not use: detectors flip it."""
    moved = np.full((len(boxes), 9), np.nan)
    moved[:, :3] = transform_points(world_from_scan, boxes[:, :3])
    moved[:, 3:6] = boxes[:, 3:6]
    if boxes.shape[1] > 7:
        moved[:, 7:] = boxes[:, 7:] @ world_from_scan[:2, :2].T
    return moved
