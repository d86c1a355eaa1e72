"""A constant-velocity Kalman filter for many objects on the ground plane."""

import numpy as np

from pcdet.structures.geometry import Array

ACCELERATION_NOISE = 4.0  # m²/s³: the variance that a velocity gains in a second
GUESSED_SPEED_ERROR = 10.0  # m/s: the standard deviation of a velocity that was not measured
MEASURED_SPEED_ERROR = 1.0  # m/s: that of a detector's


class Motion:
    """The states of T objects. Both axes have the same noise, and so share one covariance of three numbers.

    Attributes:
        position: `[T, 2]` metres.
        velocity: `[T, 2]` metres per second.
        covariance: `[T, 3]`: the variance of a position, its covariance with the velocity, and the velocity's variance.
    """

    def __init__(self) -> None:
        self.position: Array = np.zeros((0, 2))
        self.velocity: Array = np.zeros((0, 2))
        self.covariance: Array = np.zeros((0, 3))

    def add(self, position: Array, variance: Array, velocity: Array, is_measured: Array) -> None:
        """Append N objects. Their `velocity: [N, 2]` is a rough guess, unless `is_measured: [N]`."""
        covariance = np.zeros((len(position), 3))
        covariance[:, 0] = variance
        covariance[:, 2] = np.where(is_measured, MEASURED_SPEED_ERROR, GUESSED_SPEED_ERROR) ** 2
        self.position = np.concatenate([self.position, position])
        self.velocity = np.concatenate([self.velocity, velocity])
        self.covariance = np.concatenate([self.covariance, covariance])

    def keep(self, is_kept: Array) -> None:
        """Forget the objects that are not in the mask `[T]`."""
        self.position = self.position[is_kept]
        self.velocity = self.velocity[is_kept]
        self.covariance = self.covariance[is_kept]

    def advance(self, seconds: float) -> None:
        """Predict where all objects are that much later."""
        self.position = self.position + seconds * self.velocity
        transition = np.array([[1, 0, 0], [2 * seconds, 1, 0], [seconds**2, seconds, 1]])
        noise = ACCELERATION_NOISE * np.array([seconds**3 / 3, seconds**2 / 2, seconds])
        self.covariance = self.covariance @ transition + noise

    def observe_positions(self, rows: Array, position: Array, variance: Array) -> None:
        """Correct the objects `rows: [N]` by detected centres `[N, 2]`, which have the `variance: [N]`."""
        self._correct(rows, position - self.position[rows], variance, column=0)

    def observe_velocities(self, rows: Array, velocity: Array) -> None:
        """Correct the objects `rows: [N]` by detected velocities `[N, 2]`."""
        self._correct(rows, velocity - self.velocity[rows], MEASURED_SPEED_ERROR**2, column=1)

    def _correct(self, rows: Array, innovation: Array, variance: Array | float, column: int) -> None:
        """The Kalman update for a measurement of the position (`column` 0) or of the velocity (1)."""
        shared = self.covariance[rows, column : column + 2]  # with the position, and with the velocity
        gain = shared / (shared[:, column] + variance)[:, None]
        self.position[rows] += gain[:, :1] * innovation
        self.velocity[rows] += gain[:, 1:] * innovation
        self.covariance[rows] -= gain[:, [0, 0, 1]] * shared[:, [0, 1, 1]]
