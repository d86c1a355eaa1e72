"""The recordings of a user's folder: each folder of scans, with its file of poses."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcdet.datasets.custom.project import Frame, Project
from pcdet.datasets.sequences.timeline import NANOSECONDS, Timeline
from pcdet.errors import DataError
from pcdet.io.poses import Poses, read_poses
from pcdet.structures.geometry import Array

_USUAL_PERIOD = NANOSECONDS // 10  # between scans, if the poses have no times


class Recordings(NamedTuple):
    """All scans of a folder, whatever their split and whether or not they are labelled.

    Attributes:
        frames: Recording by recording.
        timeline: Their times, and their poses as the files have them.
    """

    frames: list[Frame]
    timeline: Timeline

    def rows_of(self, frames: Sequence[Frame]) -> Array:
        """Find some frames in the timeline."""
        rows = {frame.frame_id: row for row, frame in enumerate(self.frames)}
        return np.array([rows[frame.frame_id] for frame in frames])


def read_recordings(project: Project, file_name: str) -> Recordings:
    """Read each recording's poses, from the file of that name in its folder of scans or up to two folders above.

    Raises:
        DataError: If a file is missing or malformed, or has not a line for each scan.
    """
    by_folder: dict[Path, list[Frame]] = defaultdict(list)
    for frame in project.frames:
        by_folder[frame.scan.parent].append(frame)

    matrices = []
    times = []
    for folder, frames in by_folder.items():
        poses = _poses_of(folder, project.root, file_name, len(frames))
        matrices.append(poses.matrices)
        times.append(_USUAL_PERIOD * np.arange(len(frames)) if poses.times is None else poses.times)
    starts = np.cumsum([0, *map(len, matrices)])
    ordered = [frame for frames in by_folder.values() for frame in frames]
    return Recordings(ordered, Timeline(starts, np.concatenate(times), np.concatenate(matrices)))


def _poses_of(folder: Path, root: Path, file_name: str, num_scans: int) -> Poses:
    places = [place / file_name for place in (folder, *folder.parents[:2]) if place.is_relative_to(root)]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise DataError(
            f"there is no {file_name} in this folder or above it", path=folder, fix="add it, or remove POSES"
        )
    poses = read_poses(path)
    if len(poses.matrices) != num_scans:
        problem = f"the file has {len(poses.matrices)} poses, and {folder} has {num_scans} scans"
        raise DataError(problem, path=path, fix="give a line for each scan, in the order of their names")
    return poses
