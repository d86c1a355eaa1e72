"""When and where each scan of some recordings was taken."""

from typing import NamedTuple

import numpy as np

from pcdet.structures.geometry import Array, rotation_matrices

NANOSECONDS = 1_000_000_000  # in a second
NO_POSE = np.full((4, 4), np.nan)

_LONGEST_GAP = 1.5  # seconds between two sightings of an object, for them to give a velocity


class Timeline(NamedTuple):
    """F scans of S recordings, each recording's in the order of time. A scan is named by its row.

    Attributes:
        starts: `[S + 1]` each recording's first row.
        times: int64 `[F]` in nanoseconds. As floats, they would lose their last digits.
        poses: float64 `[F, 4, 4]` from each scan's frame to its recording's world. NaN where that is unknown.
    """

    starts: Array
    times: Array
    poses: Array

    def recording_of(self, row: int) -> int:
        """The number of a scan's recording."""
        return int(np.searchsorted(self.starts, row, "right")) - 1

    def pose(self, row: int) -> Array | None:
        """A copy of a scan's pose, or None if it is unknown."""
        if np.isnan(self.poses[row]).any():
            return None
        return np.array(self.poses[row])

    def earlier_rows(self, row: int, count: int) -> list[int]:
        """The scans before one, the newest first.

        Where a recording has too few, or a pose is missing, the earliest that can be placed is repeated.
        """
        first = int(self.starts[self.recording_of(row)])
        rows = []
        reached = row
        for _ in range(count):
            if reached > first and np.isfinite(self.poses[reached - 1 : reached + 1]).all():
                reached -= 1
            rows.append(reached)
        return rows

    def motion(self, now: int, then: int) -> Array:
        """`[4, 4]` from the frame of the scan `then` to that of the scan `now`."""
        if now == then:
            return np.eye(4)
        return np.linalg.solve(self.poses[now], self.poses[then])

    def lag(self, now: int, then: int) -> float:
        """The seconds from one scan to another."""
        return int(self.times[now] - self.times[then]) / NANOSECONDS

    def velocities(self, rows: Array, tracks: Array, centres: Array) -> Array:
        """Work out objects' velocities over the ground from their neighbouring sightings.

        Args:
            rows: `[N]` each box's scan.
            tracks: `[N]` its object's id, which is unique within a recording. An empty string is none.
            centres: `[N, 3]` in the scans' frames, in metres.

        Returns:
            `[N, 2]` along each scan's x and y, in metres per second. NaN for an object that was seen only once.
        """
        rotations = self.poses[rows, :3, :3]
        in_world = np.einsum("nij,nj->ni", rotations, centres) + self.poses[rows, :3, 3]
        recordings = np.searchsorted(self.starts, rows, "right")
        order = np.lexsort((rows, tracks, recordings))

        one, following = order[:-1], order[1:]
        gaps = (self.times[rows[following]] - self.times[rows[one]]) / NANOSECONDS
        is_same_object = (tracks[one] == tracks[following]) & (recordings[one] == recordings[following])
        is_link = is_same_object & (tracks[one] != "") & (gaps > 0) & (gaps <= _LONGEST_GAP)
        before = np.arange(len(rows))
        after = np.arange(len(rows))
        before[following[is_link]] = one[is_link]
        after[one[is_link]] = following[is_link]

        seconds = (self.times[rows[after]] - self.times[rows[before]]) / NANOSECONDS
        seconds[seconds == 0] = np.nan
        over_ground = (in_world[after] - in_world[before]) / seconds[:, None]
        return np.einsum("nji,nj->ni", rotations, over_ground)[:, :2]


def pose_matrices(quaternions: Array, translations: Array) -> Array:
    """`[N, 4, 4]` from quaternions `[N, 4]`, w first, and translations `[N, 3]`."""
    poses = np.tile(np.eye(4), (len(quaternions), 1, 1))
    poses[:, :3, :3] = rotation_matrices(quaternions)
    poses[:, :3, 3] = translations
    return poses
