"""Decides which detection continues which track."""

from typing import NamedTuple

import numpy as np

from pcdet.inference.tracking.motion import Motion
from pcdet.structures.geometry import Array

_GATE = 13.8  # squared standard deviations: a true partner lies farther once in a thousand times
_SIZE_ERROR = 0.25  # the standard deviation of the logarithm of a detected size
_HEIGHT_ERROR = 0.5  # metres
_CENTRE_ERROR = 0.1  # the standard deviation of a detected centre, as a share of the footprint's mean side
_LEAST_CENTRE_ERROR = 0.05  # metres
_COST_OF_NO_PARTNER = 30.0  # a pair that costs more is left apart
_PATIENCE = 0.65  # seconds without a detection, after which a track ends
_LEAST_PATIENCE = 3  # scans, for slow sensors
_SETTLED = 3  # detections, after which a velocity is known

_TRACK = np.dtype(
    [
        ("id", np.int64),
        ("label", np.int64),
        ("z", float),
        ("log_size", float, 3),
        ("detected_velocity", float, 2),  # the detector's last, or 0
        ("score_sum", float),
        ("hits", np.int64),
        ("unseen_for", float),
        ("misses", np.int64),
    ]
)


class Observations(NamedTuple):
    """One scan's N detections, in the frame in which objects are followed.

    Attributes:
        boxes: `[N, 9]` in metres. A velocity that the detector does not give is NaN.
        labels: `[N]` a number for each class.
        scores: `[N]` confidences.
        is_strong: `[N]` whether a detection is matched before the weak ones, and may start a track.
    """

    boxes: Array
    labels: Array
    scores: Array
    is_strong: Array


class Association:
    """The live tracks of one recording.

    Attributes:
        tracks: `[T]` records, by rising `id`.
        motion: Their positions and velocities.
    """

    def __init__(self) -> None:
        self.tracks = np.zeros(0, _TRACK)
        self.motion = Motion()
        self._next_id = 1

    def step(self, seen: Observations, seconds: float, is_over_ground: bool) -> Array:
        """Match the next scan's detections.

        Args:
            seen: The detections.
            seconds: The time since the last scan.
            is_over_ground: Whether the frame stands still. In a sensor's own frame, a detector's velocity is not the
                one at which a box moves, and serves only as a first guess.

        Returns:
            `[N]` each detection's row in `tracks`, or -1 for a weak one that continues no track.
        """
        self._end_lost_tracks()
        self.motion.advance(seconds)
        self.tracks["unseen_for"] += seconds
        self.tracks["misses"] += 1

        centre_variance = _LEAST_CENTRE_ERROR**2 + _CENTRE_ERROR**2 * seen.boxes[:, 3] * seen.boxes[:, 4]
        log_size = np.log(seen.boxes[:, 3:6])
        has_velocity = ~np.isnan(seen.boxes[:, 7] + seen.boxes[:, 8])
        velocity = np.where(has_velocity[:, None], seen.boxes[:, 7:], 0)
        is_measured = has_velocity & is_over_ground

        rows, columns = _match_strong_first(self._costs(seen, log_size, centre_variance), seen.is_strong)
        self.motion.observe_positions(rows, seen.boxes[columns, :2], centre_variance[columns])
        if is_measured.any():
            self.motion.observe_velocities(rows[is_measured[columns]], velocity[columns[is_measured[columns]]])
        track_rows = np.full(len(seen.boxes), -1)
        track_rows[columns] = rows

        starting = np.flatnonzero(seen.is_strong & (track_rows < 0))
        if len(starting):
            track_rows[starting] = len(self.tracks) + np.arange(len(starting))
            guess = velocity[starting]
            if not is_over_ground:
                guess = guess + self._apparent_velocity_of_the_ground()
            self.motion.add(seen.boxes[starting, :2], centre_variance[starting], guess, is_measured[starting])
            self._add_tracks(seen.labels[starting])

        columns = np.flatnonzero(track_rows >= 0)
        self._note(track_rows[columns], seen.boxes[columns, 2], log_size[columns], velocity[columns])
        self.tracks["score_sum"][track_rows[columns]] += seen.scores[columns]
        return track_rows

    def _end_lost_tracks(self) -> None:
        """A young track is not waited for long: its velocity is vague, so that it would take any neighbour."""
        misses = self.tracks["misses"]
        is_awaited = (self.tracks["unseen_for"] < _PATIENCE) | (misses < _LEAST_PATIENCE)
        is_alive = is_awaited & (misses <= self.tracks["hits"])
        if not is_alive.all():
            self.tracks = self.tracks[is_alive]
            self.motion.keep(is_alive)

    def _costs(self, seen: Observations, log_size: Array, centre_variance: Array) -> Array:
        """`[T, N]`: twice the negative log-likelihood of each pair, but for a constant."""
        variance = self.motion.covariance[:, :1] + centre_variance
        offsets = seen.boxes[:, :2] - self.motion.position[:, None]
        distance = (offsets**2).sum(2) / variance
        height = ((seen.boxes[:, 2] - self.tracks["z"][:, None]) / _HEIGHT_ERROR) ** 2
        size = ((log_size - self.tracks["log_size"][:, None]) ** 2).sum(2) / _SIZE_ERROR**2
        costs = np.minimum(distance + height + size + 2 * np.log(variance), _COST_OF_NO_PARTNER)
        is_possible = (distance < _GATE) & (height < _GATE) & (seen.labels == self.tracks["label"][:, None])
        return np.where(is_possible, costs, _COST_OF_NO_PARTNER)

    def _apparent_velocity_of_the_ground(self) -> Array:
        """`[2]`, from what the tracks' velocities have in common. Most objects stand still."""
        is_settled = (self.tracks["hits"] >= _SETTLED) & (self.tracks["misses"] <= 1)
        if not is_settled.any():
            return np.zeros(2)
        return np.median((self.motion.velocity - self.tracks["detected_velocity"])[is_settled], axis=0)

    def _add_tracks(self, labels: Array) -> None:
        new = np.zeros(len(labels), _TRACK)
        new["id"] = self._next_id + np.arange(len(labels))
        new["label"] = labels
        self._next_id += len(labels)
        self.tracks = np.concatenate([self.tracks, new])

    def _note(self, rows: Array, z: Array, log_size: Array, velocity: Array) -> None:
        """Record a detection for each of these tracks. A size is the mean of all so far."""
        tracks = self.tracks
        tracks["hits"][rows] += 1
        tracks["unseen_for"][rows] = 0
        tracks["misses"][rows] = 0
        tracks["z"][rows] = z
        tracks["detected_velocity"][rows] = velocity
        tracks["log_size"][rows] += (log_size - tracks["log_size"][rows]) / tracks["hits"][rows, None]


def _match_strong_first(costs: Array, is_strong: Array) -> tuple[Array, Array]:
    """The rows and columns of the cheapest pairs. Weak columns get only the rows that strong ones leave."""
    rows, columns = _match(np.where(is_strong, costs, _COST_OF_NO_PARTNER))
    if is_strong.all():
        return rows, columns
    left = np.where(is_strong, _COST_OF_NO_PARTNER, costs)
    left[rows] = _COST_OF_NO_PARTNER
    weak_rows, weak_columns = _match(left)
    return np.concatenate([rows, weak_rows]), np.concatenate([columns, weak_columns])


def _match(costs: Array) -> tuple[Array, Array]:
    from scipy.optimize import linear_sum_assignment  # slow to import

    rows, columns = linear_sum_assignment(costs)
    is_pair = costs[rows, columns] < _COST_OF_NO_PARTNER
    return rows[is_pair], columns[is_pair]
